"""Proving that one image holds a copy of another. Nothing here imports torch."""
