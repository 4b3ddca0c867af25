# What whitening and score normalisation add to best/copies-small.
base: best/copies-small
variants:
  both: {}
  score normalisation alone: {student.whiten: null}
  whitening alone: {student.background: 0}
  neither: {student: {whiten: null, background: 0}}
