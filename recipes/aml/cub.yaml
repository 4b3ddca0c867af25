# The paper's method on CUB-200-2011, with the authors' tuned values. Set data.root.
extends: aml/base
data: {layout: cub}
phases:
  distill:
    lr: 1.4025e-4
    losses:
      relational_ts: {weight: 0.7718}
      relational_ss: {weight: 0.6684}
