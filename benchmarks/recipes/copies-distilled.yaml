# best/copies-small, which also follows a teacher. Set data.root, and teacher.weights to that of copies-teacher.yaml.
extends: best/copies-small
student: {dim: 384}
phases:
  joint:
    losses:
      absolute: {power: 1, weight: 4}
      recent_contextual: {k: 1024, teacher_temperature: 0.1, student_temperature: 0.1}
    reuse: 2
    lr: 7.6e-4
    lr_scale: 1
