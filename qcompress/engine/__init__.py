"""Runs an ONNX graph on torch, differentiably."""
