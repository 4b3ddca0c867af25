# The recommended low-resolution query model, for two CPU cores, with aml/small's teacher.
# Set data.root to a folder of class folders.
extends: best/asymmetric
data: {val_below_classes: 20}
teacher: {backbone: resnet18.tv_in1k, size: 224}
student: {size: 80}
phases:
  teacher: {batch: 40, min_class_images: 2, steps: 60, lr: 5e-5, validations: 2}
  distill: {batch: 48, steps: 180}
