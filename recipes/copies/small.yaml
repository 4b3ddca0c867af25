# The multi-head method at a size for two CPU cores. Set data.root to a folder of originals.
extends: copies/multi-head
teacher: {backbone: resnet50.tv_in1k, size: 128}
student: {size: 128}
phases:
  joint:
    batch: 64
    steps: 200
    losses:  # equal weights cost micro-AP on held-out originals
      multi_head: {soft1: 0.01, soft2: 0.01, distance3: 0.08, hard_teacher: 0.45, hard_student: 0.45}
