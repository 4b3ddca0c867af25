# Three teachers, with nothing set but the backbone and the sizes.
base: best/asymmetric-small
seeds: 1
variants:
  ResNet-18: {}
  ConvNeXt-T: {teacher: {backbone: convnext_tiny.fb_in22k, size: 160}, student.size: 64}
  DINOv2-S: {teacher.backbone: vit_small_patch14_dinov2.lvd142m, student.size: 70}
