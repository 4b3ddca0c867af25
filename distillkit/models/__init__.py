"""Encoders, saved models, and their ONNX export and runtime."""
