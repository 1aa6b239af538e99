"""Post-training quantization: activation statistics, dynamic ranges, calibration caches and Q/DQ models."""
