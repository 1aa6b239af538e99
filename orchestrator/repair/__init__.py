"""Finding the layers that lose accuracy in INT8, and repairing them. `pipeline` is the entry point."""
