"""Embedding, ranking, metrics and cost."""
