# The recommended copy detector, for two CPU cores. Set data.root to a folder of originals.
extends: best/copies
student: {size: 128}
phases:
  joint: {batch: 64, steps: 480}
