# Query resolutions, against a teacher that is trained and used small.
base: aml/cub
variants:
  teacher trained at 224: {teacher.size: 224, student: null, phases.distill: null}
  distilled to 317: {student.size: 317}
  distilled to 224: {student.size: 224}
  distilled to 158: {student.size: 158}
