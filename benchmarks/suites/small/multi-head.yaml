# The multi-head terms, against a student that trains alone for the same steps.
base: copies/small
variants:
  student alone:
    teacher: null
    phases.joint: {learn: [student], losses: {multi_head: null, classify: {}}}
  multi-head: {}
  equal weights:
    phases.joint.losses.multi_head: {soft1: 0.2, soft2: 0.2, distance3: 0.2, hard_teacher: 0.2, hard_student: 0.2}
  no soft labels:
    phases.joint.losses.multi_head: {soft1: 0, soft2: 0, distance3: 0.4, hard_teacher: 0.3, hard_student: 0.3}
  no feature distance:
    phases.joint.losses.multi_head: {soft1: 0.25, soft2: 0.25, distance3: 0, hard_teacher: 0.25, hard_student: 0.25}
