# A first run on built-in photos; it downloads only the backbone's weights.
extends: aml/small
data: {layout: demo-shop}
teacher: {size: 128, whiten_classes: true}
student: {size: 56}
phases:
  teacher:
    views: {steps: {crop: {area: [0.5, 1]}, flip: {p: 0}}}
    batch: 32
    steps: 40
    lr: auto
  distill:
    views:
      count: 2
      steps: {crop: {area: [0.5, 1]}, flip: {p: 0}, mixup: {p: 0}}
    losses: {absolute: {power: 1}}
    optimizer: muon
    freeze_stages: [4]
    batch: 24
    steps: 160
    reuse: 3
    lr: auto
    warmup: 0.1
