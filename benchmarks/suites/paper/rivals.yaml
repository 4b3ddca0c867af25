# Other published distillation losses, at their usual settings, on the paper's views.
base: aml/cub
variants:
  the paper: {}
  regression:
    phases.distill.losses: {relational_ts: null, relational_ss: null}
    phases.distill.views: {count: 1, steps: {crop: null, flip: null, jitter: null, mixup: null}}
  contextual:
    phases.distill.losses: {absolute: null, relational_ts: null, relational_ss: null, contextual: {}}
  d3still:
    phases.distill.losses: {absolute: null, relational_ts: null, relational_ss: null, d3still: {}}
  rkd:
    phases.distill.losses: {absolute: null, relational_ts: null, relational_ss: null, rkd: {}}
  pkt:
    phases.distill.losses: {absolute: null, relational_ts: null, relational_ss: null, pkt: {}}
