# Multi-head distillation for finding an image's source: our reading of a patent by Xiamen Meiya Pico.
# Set data.root to a folder of originals.
data: {layout: copies}
teacher: {backbone: resnet101.tv_in1k, size: 224, pool: avg, dim: native}
student: {backbone: resnet18.tv_in1k, size: 224, pool: avg, dim: native}
phases:
  joint:
    learn: [teacher, student]
    views:
      steps:
        crop: {area: [0.15, 1], ratio: [0.6, 1.67], p: 0.6}
        flip: {}
        rotate: {degrees: 40, p: 0.35}
        jitter: {p: 0.4}
        grey: {p: 0.25}
        paste: {p: 0.25}
        some_of:
          n: [0, 2]
          steps:
            turn: {p: 0.3}
            perspective: {p: 0.5}
            text: {}
            shape: {p: 0.5}
            pad: {}
            blur: {}
            rescale: {p: 0.5}
            noise: {p: 0.5}
            jpeg: {}
    losses:
      multi_head: {soft1: 0.2, soft2: 0.2, distance3: 0.2, hard_teacher: 0.2, hard_student: 0.2, temperature: 4}
    # The patent says nothing of the optimiser.
    optimizer: muon
    batch: 256
    epochs: 30
    lr: 8e-4
    warmup: 0.1
tune:
  ranges:
    phases.joint.losses.multi_head.soft1: &weight {low: 0.02, high: 1, log: true}
    phases.joint.losses.multi_head.soft2: *weight
    phases.joint.losses.multi_head.distance3: *weight
    phases.joint.losses.multi_head.hard_teacher: *weight
    phases.joint.losses.multi_head.hard_student: *weight
    phases.joint.losses.multi_head.temperature: {low: 1, high: 8, log: true}
  sum_to_one:
    - phases.joint.losses.multi_head.soft1
    - phases.joint.losses.multi_head.soft2
    - phases.joint.losses.multi_head.distance3
    - phases.joint.losses.multi_head.hard_teacher
    - phases.joint.losses.multi_head.hard_student
