"""Decoding, layouts, splits and samplers."""
