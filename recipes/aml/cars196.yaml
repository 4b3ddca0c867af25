# The paper's method on Cars196, with the authors' tuned values. Set data.root.
extends: aml/base
data: {layout: cars196}
phases:
  distill:
    lr: 1.1692e-4
    losses:
      relational_ts: {weight: 0.6371}
      relational_ss: {weight: 0.7731}
