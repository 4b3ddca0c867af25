# The recommended query model for a model that you have, as it is: no teacher phase, no projection, no labels.
# Set data.root, and teacher.backbone (a timm name, hf-hub:id or file.py:function) or teacher.weights.
extends: best/asymmetric-small
data: {watch: images}
teacher: {size: null, dim: native}
student: {init: auto, backbone: resnet18.tv_in1k, pool: native, size: 112}
phases:
  teacher: null
  distill: {steps: 360}
pick:
  students:
    - {init: teacher}
    - {init: teacher, patch: 21}
    - {init: teacher, depth: 0.6}
    - {backbone: convnext_tiny.fb_in22k, pool: native}
    - {backbone: vit_small_patch14_dinov2.lvd142m, pool: native}
    - {backbone: efficientnet_b0.ra_in1k, pool: native}
    - {backbone: mobilenetv4_conv_small.e2400_r224_in1k, pool: native}
    - {backbone: resnet18.tv_in1k, pool: native}
