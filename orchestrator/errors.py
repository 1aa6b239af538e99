"""Exceptions whose message states the cause and the fix. The CLI prints them without a traceback."""


class OrchestratorError(Exception):
    """Base class of all exceptions that the orchestrator raises deliberately."""


class ConfigError(OrchestratorError):
    """An invalid setting, command-line argument or YAML file."""


class DataError(OrchestratorError):
    """Samples or labels that are unreadable or do not match the model."""


class ModelError(OrchestratorError):
    """A model that cannot be read, run or quantized."""


class CacheError(OrchestratorError):
    """A calibration cache that is unreadable or does not match the model."""


class BackendError(OrchestratorError):
    """A runtime that is missing or broken, or that failed to build or run an engine."""
