# The paper's method at a size for two CPU cores. Set data.root to a folder of class folders.
extends: aml/base
data: {val_below_classes: 20}  # a teacher can overfit so few classes, so some are held out to tell
teacher: {backbone: resnet18.tv_in1k, size: 224}
student: {size: 80}
phases:
  teacher:
    batch: 40
    min_class_images: 2
    steps: 60
    lr: 5e-5
    validations: 2  # with validation data, a teacher that got worse is not kept
  distill:
    batch: 4
    steps: 250
