# What reuse and the recommended recipe do to the student's time and score, with one teacher.
base: aml/small
variants:
  aml/small: {}
  reuse 4: {phases.distill.reuse: 4}
  best/asymmetric-small: {base: best/asymmetric-small}
  the same, cut short: {base: best/asymmetric-small, phases.distill.steps: 42}
  the same, with no zoom: {base: best/asymmetric-small, student.zoom: null}
