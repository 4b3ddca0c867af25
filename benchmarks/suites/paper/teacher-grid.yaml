# The teacher's training resolution (teacher.size) by its test resolution (student.size, untrained).
base: aml/cub
set: {phases.distill: null}
setting: student
grid:
  teacher.size: [448, 317, 224, 158]
  student.size: [448, 317, 224, 158]
