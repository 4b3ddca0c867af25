# The recommended low-resolution query model: the paper's teacher and sizes, taught another way.
# Set data.root, and data.layout for a published set.
extends: aml/base
student: {zoom: auto}
phases:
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
    lr: 4e-4
    warmup: 0.1
tune:
  ranges:
    phases.distill.lr: {low: 1e-4, high: 1e-3}
    phases.distill.losses.relational_ts.weight: null
    phases.distill.losses.relational_ss.weight: null
    phases.distill.losses.recent_contextual.weight: {low: 0, high: 6}
