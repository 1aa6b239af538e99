"""Runners execute a float or fake-quantized ONNX model."""
