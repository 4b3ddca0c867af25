# The recommended low-resolution query model, for two CPU cores.
# Set data.root to a folder of class folders.
extends: best/asymmetric
teacher: {backbone: resnet18.tv_in1k, size: 224}
student: {size: 80}
phases:
  teacher: {batch: 40, min_class_images: 2, steps: 60}
  distill: {batch: 48, steps: 180}
pick:
  teachers:  # in the order in which they are screened, should time run out
    - {backbone: convnext_tiny.fb_in22k, size: 160}
    - {backbone: efficientnet_b0.ra_in1k}
    - {backbone: vit_small_patch14_dinov2.lvd142m, size: 168}
    - {backbone: resnet18.tv_in1k}
  students:
    - {init: teacher}
    - {init: teacher, patch: 21}
    - {init: teacher, depth: 0.6}
    - {backbone: efficientnet_b0.ra_in1k, pool: native}
    - {backbone: mobilenetv4_conv_small.e2400_r224_in1k, pool: native}
  images: 384
  trials: 4
  trial_steps: 30
