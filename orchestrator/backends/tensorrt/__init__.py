"""TensorRT 8.5 to 11, with device memory, streams and events through PyCUDA."""
