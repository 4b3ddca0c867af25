# The recommended copy detector: the student trains alone, then is whitened and normalises its scores.
# Set data.root to a folder of originals.
extends: copies/multi-head
teacher: null
student:
  whiten: 512
  whiten_stages: [2, 3]  # they tell look-alikes apart better than the last stage, at no further cost
  whiten_pool: gem
  background: 10000
phases:
  joint:
    learn: [student]
    losses: {multi_head: null, classify: {margin: 0.15}}
    epochs: 90
    lr: auto
    lr_scale: 2  # copy detection is far from what the backbone was trained for
    table_lr: 0.2
tune: null
