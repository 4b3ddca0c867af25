# A first run on built-in photos; it downloads only the backbone's weights.
extends: aml/small
data: {layout: demo}
teacher: {size: 128}
student: {size: 48}
phases:
  teacher:
    batch: 32
    steps: 25
  distill:
    views: {count: 4}
    batch: 8
    steps: 160
    reuse: 4
