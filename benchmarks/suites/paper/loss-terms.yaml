# The paper's three terms, together and alone.
base: aml/cub
variants:
  all three: {}
  absolute: {phases.distill.losses: {relational_ts: null, relational_ss: null}}
  relational_ts: {phases.distill.losses: {absolute: null, relational_ss: null}}
  relational_ss: {phases.distill.losses: {absolute: null, relational_ts: null}}
