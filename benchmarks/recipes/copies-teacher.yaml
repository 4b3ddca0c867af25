# A strong teacher for copies: DINOv2-S, fine-tuned on the student's edits. Set data.root.
extends: copies/multi-head
teacher: {backbone: vit_small_patch14_dinov2.lvd142m, size: 140, pool: native, dim: 384}
student: null
phases:
  joint:
    learn: [teacher]
    losses: {multi_head: null, classify: {margin: 0.15}}
    optimizer: adamw
    batch: 32
    steps: 180
    lr: 2e-5
    table_lr: 0.2
tune: null
