# A smaller image, a smaller network at about the same FLOPs, and both together.
base: aml/small
variants:
  smaller image: {}
  smaller network: {student: {backbone: mobilenetv2_100.ra_in1k, size: 224}}
  both: {student.backbone: mobilenetv2_100.ra_in1k}
