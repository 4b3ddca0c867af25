# Distils a model that you have, as it is: no teacher phase, no projection, no labels.
# Set data.root, and teacher.backbone (a timm name, hf-hub:id or file.py:function) or teacher.weights.
extends: aml/base
teacher: {size: null, pool: native, dim: native}
student: {backbone: resnet18.tv_in1k, size: 160}
phases:
  teacher: null
  distill:
    batch: 16
    views: {count: 4}
    steps: 1000
    reuse: 4
