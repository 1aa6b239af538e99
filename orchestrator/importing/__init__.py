"""Converters from other frameworks and from Hugging Face to ONNX. `converters.py` has the registry."""
