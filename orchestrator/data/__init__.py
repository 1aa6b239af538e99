"""Datasets: indexing, decoding and batching of samples, and reading of their labels and annotations."""
