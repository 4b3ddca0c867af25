# The teacher's training resolution (teacher.size) by its test resolution (student.size, untrained).
base: aml/small
set: {phases.distill: null}
setting: student
grid:
  teacher.size: [224, 160, 112, 80]
  student.size: [224, 160, 112, 80]
