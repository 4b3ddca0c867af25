"""The training loop, teacher reuse and checkpoints."""
