# Coupling, and what each augmentation adds, with the `absolute` loss alone.
base: aml/cub
set:
  phases.distill.losses: {relational_ts: null, relational_ss: null}
variants:
  coupled with mixup: {}
  coupled: {phases.distill.views.steps: {mixup: null}}
  uncoupled:
    phases.distill.views: {coupled: false, steps: {mixup: null}}
  crop and flip: {phases.distill.views.steps: {jitter: null, mixup: null}}
  none:
    phases.distill.views: {count: 1, steps: {crop: null, flip: null, jitter: null, mixup: null}}
