# The paper's main findings in one comparison, so that the rows share their teacher and its outputs.
base: aml/small
variants:
  the paper's method: {}
  absolute alone:
    phases.distill.losses: {relational_ts: null, relational_ss: null}
  contextual similarity:
    phases.distill.losses: {absolute: null, relational_ts: null, relational_ss: null, contextual: {}}
  D3still:
    phases.distill.losses: {absolute: null, relational_ts: null, relational_ss: null, d3still: {}}
  uncoupled views: {phases.distill.views.coupled: false}
  MobileNetV2 at 224 px: {student: {backbone: mobilenetv2_100.ra_in1k, size: 224}}
