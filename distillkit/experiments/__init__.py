"""Run, check, evaluate, compare and tune."""
