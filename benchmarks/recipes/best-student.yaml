# The student's phase of best/asymmetric-small under aml/small's teacher, so that rows differ in the student alone.
extends: best/asymmetric-small
data: {watch: false}
teacher: {pool: gem, whiten_classes: false}
phases:
  teacher: {lr: 5e-5}
  distill: {lr: 4e-4, validations: 0}
