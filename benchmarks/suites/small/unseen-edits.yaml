# best/copies-small with kinds of edit left out of its training. Read each run's top1_by_edit.
base: best/copies-small
seeds: 1
set: {phases.joint.steps: 180}
variants:
  no overlays or loss of quality:
    phases.joint.views.steps.some_of.steps: {text: null, shape: null, pad: null, blur: null, rescale: null, noise: null, jpeg: null}
  no rotation, paste or colour:
    phases.joint.views.steps: {rotate: null, paste: null, jitter: null, grey: null}
    phases.joint.views.steps.some_of.steps: {turn: null, perspective: null}
