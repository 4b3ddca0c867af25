# What the student starts from.
base: aml/small
variants:
  the teacher: {}
  ImageNet: {student.backbone: resnet18.tv_in1k}
  ImageNet, then trained small with labels:
    student.backbone: resnet18.tv_in1k
    phases.labels:
      before: distill
      learn: [student]
      losses: {triplet: {}}
      batch: 40
      steps: 60
      lr: 5e-5
