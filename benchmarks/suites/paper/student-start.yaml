# What the student starts from.
base: aml/cub
variants:
  the teacher: {}
  ImageNet: {student.backbone: resnet50.tv_in1k}
  ImageNet, then trained small with labels:
    student.backbone: resnet50.tv_in1k
    phases.labels:
      before: distill
      learn: [student]
      losses: {triplet: {}}
      batch: 200
      epochs: 200
      epoch_images: 8000
      lr: 3e-5
