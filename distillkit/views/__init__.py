"""Augmented views: parameters are drawn once, then rendered at any size."""
