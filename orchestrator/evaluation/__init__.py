"""Accuracy metrics: one Evaluator for each task, against the float model and the labels."""
