# What the paper leaves open, tried on best/asymmetric-small.
base: ../../recipes/best-student.yaml
set: {phases.distill.steps: 90}
seeds: 1
variants:
  one after the other: {}
  both asymmetries:  # about the same FLOPs, from a smaller network on a somewhat smaller image
    student: {backbone: mobilenetv2_100.ra_in1k, size: 192}
    phases.distill.freeze_stages: []
  both, at 80 px:
    student.backbone: mobilenetv2_100.ra_in1k
    phases.distill.freeze_stages: []
  joint training:  # the teacher goes on learning its labels, and the distillation terms reach it too
    phases.distill: {learn: [teacher, student], reuse: 1, lr: 1e-4, losses: {triplet: {network: teacher}}}
