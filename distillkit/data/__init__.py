"""Decoding, layouts and samplers."""
