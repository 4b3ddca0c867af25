# Resolution-asymmetric metric learning (Suma and Tolias, arXiv 2210.05463), with the paper's settings.
data: {layout: folders}
teacher: {backbone: resnet50.tv_in1k, size: 448, pool: gem, dim: 512}
student: {size: 224, init: teacher}
phases:
  teacher:
    learn: [teacher]
    views:
      steps: {crop: {}, flip: {}}
    losses:
      triplet: {margin: 0.7}
    batch: 200
    per_class: 4
    min_class_images: 4
    epochs: 200
    epoch_images: 8000
    lr: 3e-5  # our choice: the paper gives none
  distill:
    learn: [student]
    views:
      count: 8
      steps: {crop: {}, flip: {}, jitter: {}, mixup: {alpha: 0.2}}
    losses:
      absolute: {}
      relational_ts: {weight: 0.7}
      relational_ss: {weight: 0.7}
    batch: 200
    epochs: 200
    epoch_images: 8000
    lr: 1.1e-4
tune:
  ranges:
    phases.distill.lr: {low: 3e-5, high: 5e-4, log: true}
    phases.distill.losses.relational_ts.weight: {low: 0, high: 1}
    phases.distill.losses.relational_ss.weight: {low: 0, high: 1}
