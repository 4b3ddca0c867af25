# The multi-head student against one that trains alone, with the same steps, margin, whitening and normalisation.
base: best/copies-small
variants:
  student alone:
    phases.joint: {steps: 200, lr: 8e-4, lr_scale: 1}
  multi-head:
    base: copies/small
    student: {whiten: 512, whiten_stages: [2, 3], whiten_pool: gem, background: 10000}
    phases.joint: {table_lr: 0.2, losses: {multi_head: {margin: 0.15}}}
