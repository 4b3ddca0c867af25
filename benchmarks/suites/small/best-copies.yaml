# What whitening and score normalisation add to best/copies-small.
base: best/copies-small
variants:
  all: {}
  means for GeM: {student.whiten_pool: null}
  last stage only: {student.whiten_stages: []}
  no whitening: {student.whiten: null}
  no score normalisation: {student.background: 0}
  neither: {student: {whiten: null, background: 0}}
