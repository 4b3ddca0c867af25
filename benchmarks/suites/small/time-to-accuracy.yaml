# What reuse and the recommended recipe do to the student's time and score, with one teacher.
base: aml/small
variants:
  aml/small: {}
  reuse 4: {phases.distill.reuse: 4}
  the best student: {base: ../../recipes/best-student.yaml}
  the same, with no zoom: {base: ../../recipes/best-student.yaml, student.zoom: null}
