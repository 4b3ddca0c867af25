"""The image index."""
