# The number of views of each image.
base: aml/cub
grid:
  phases.distill.views.count: [8, 2, 4, 16]
