# The multi-head method at a size for two CPU cores. Set data.root to a folder of originals.
extends: copies/multi-head
teacher: {backbone: resnet50.tv_in1k, size: 128}
student: {size: 128}
phases:
  joint:
    batch: 64
    steps: 200
