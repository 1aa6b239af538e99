"""Files for use outside the orchestrator: DeepStream configs, converted caches and Q/DQ models."""
