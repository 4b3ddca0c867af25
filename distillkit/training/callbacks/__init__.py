"""What watches or steers the training loop."""
