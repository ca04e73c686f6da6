"""Measures files in onnxruntime. Nothing here imports torch."""
