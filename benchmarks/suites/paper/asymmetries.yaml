# A smaller image, a smaller network at about the same FLOPs, and both together.
base: aml/cub
variants:
  smaller image: {}
  smaller network: {student: {backbone: resnet18.tv_in1k, size: 336}}
  both: {student.backbone: resnet18.tv_in1k}
