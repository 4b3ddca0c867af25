# Query resolutions, against a teacher that is trained and used small.
base: aml/small
variants:
  teacher trained at 80: {teacher.size: 80, student: null, phases.distill: null}
  distilled to 160: {student.size: 160}
  distilled to 112: {student.size: 112}
  distilled to 80: {student.size: 80}
