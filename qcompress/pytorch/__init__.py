"""PyTorch models to ONNX, through torch's own exporter."""
