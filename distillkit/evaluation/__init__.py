"""Scoring protocols, metrics and cost."""
