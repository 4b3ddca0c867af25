# The recommended low-resolution query model: the paper's backbone and sizes, taught another way.
# Set data.root, and data.layout for a published set.
extends: aml/base
data: {watch: true}
teacher: {pool: native, whiten_classes: true}
student: {zoom: auto}
phases:
  teacher: {lr: auto, validations: 2}
  distill:
    views:
      count: 1
      steps: {crop: {area: [0.55, 1]}, mixup: null}
    losses:
      absolute: {power: 1}
      relational_ts: null
      relational_ss: null
      recent_contextual: {weight: 3, k: 1024, teacher_temperature: 0.1, student_temperature: 0.1}
    optimizer: muon
    freeze_stages: [4]
    batch: 256
    epochs: 1000
    reuse: 3
    lr: auto
    warmup: 0.1
    validations: 2
    validate_by: agreement
tune:
  ranges:
    phases.distill.lr: {low: 1e-5, high: 1e-3}
    phases.distill.losses.relational_ts.weight: null
    phases.distill.losses.relational_ss.weight: null
    phases.distill.losses.recent_contextual.weight: {low: 0, high: 6}
pick:
  teachers:
    - {backbone: vit_base_patch14_dinov2.lvd142m, size: 336}
    - {backbone: convnext_base.fb_in22k, size: 320}
    - {backbone: vit_small_patch14_dinov2.lvd142m, size: 336}
    - {backbone: convnext_tiny.fb_in22k, size: 320}
    - {backbone: resnet50.tv_in1k, size: 448}
    - {backbone: efficientnet_b0.ra_in1k, size: 320}
  students:
    - {init: teacher}
    - {init: teacher, patch: 21}
    - {init: teacher, depth: 0.6}
    - {backbone: vit_small_patch14_dinov2.lvd142m, pool: native}
    - {backbone: convnext_tiny.fb_in22k, pool: native}
    - {backbone: efficientnet_b0.ra_in1k, pool: native}
    - {backbone: mobilenetv4_conv_small.e2400_r224_in1k, pool: native}
    - {backbone: resnet18.tv_in1k, pool: native}
  images: 4096
  trials: 8
  trial_steps: 300
