# best/asymmetric-small with one of its changes undone at a time, then what the paper leaves open.
base: ../../recipes/best-student.yaml
set: {phases.distill.steps: 90}
seeds: 2
variants:
  all changes: {}
  no zoom: {student.zoom: null}
  no contextual loss: {phases.distill.losses.recent_contextual: null}
  AdamW: {phases.distill: {optimizer: adamw, lr: 2e-4}}
  last stage learns: {phases.distill.freeze_stages: []}
  8 views of 6 images: {phases.distill: {batch: 6, views: {count: 8}}}
  the paper's crops and mixup:
    phases.distill.views.steps: {crop: {area: [0.08, 1]}, mixup: {}}
  no reuse: {phases.distill.reuse: 1}
  aml/small: {base: aml/small, phases.distill.steps: 125}
  aml/small with zoom: {base: aml/small, student.zoom: auto, phases.distill.steps: 125}
