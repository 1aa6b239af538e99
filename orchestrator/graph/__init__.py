"""ONNX graphs: file I/O, indexing, analysis and rewriting. Nothing in this package runs a model."""
