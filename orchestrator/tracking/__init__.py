"""Logging sweeps to MLflow. Only the writer subprocess imports MLflow: see `writer`."""
