# The paper's method on Stanford Online Products, with the authors' tuned values. Set data.root.
extends: aml/base
data: {layout: sop}
phases:
  teacher:
    batch: 4000
  distill:
    lr: 1.7579e-4
    losses:
      relational_ts: {weight: 0.7482}
      relational_ss: {weight: 0.6778}
