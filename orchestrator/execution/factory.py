"""Creating the executor that the `executor` setting names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import util

from orchestrator.config.schema import SweepConfig
from orchestrator.errors import ConfigError
from orchestrator.execution.base import Executor, MessageCallback
from orchestrator.execution.local import LocalExecutor
from orchestrator.storage.store import Store

_REQUIRED_PACKAGES = {"ray": "ray", "slurm": "submitit"}


def create_executor(config: SweepConfig, store: Store, log_message: MessageCallback) -> Executor:
    """Return an executor, which the caller must close. Only a cluster's own library is imported."""
    name = config.executor
    if name == "local":
        return LocalExecutor(config.jobs, log_message)
    package = _REQUIRED_PACKAGES[name]
    if util.find_spec(package) is None:
        raise ConfigError(f'executor={name} needs the package {package}. Install the "{name}" extra.')
    if name == "ray":
        # Ray's native signal handlers would replace those of the calling process.
        with _override_environment(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1"):
            from orchestrator.execution.ray import RayExecutor

            return RayExecutor(config, store, log_message)
    # By default, importing submitit reconfigures logging, which closes every existing handler.
    with _override_environment(SUBMITIT_LOG_LEVEL="NOCONFIG"):
        from orchestrator.execution.slurm import SlurmExecutor

    return SlurmExecutor(config, store, log_message)


@contextmanager
def _override_environment(**defaults: str) -> Iterator[None]:
    """Set the unset variables in `defaults`. On exit, undo this and any change that a library made."""
    saved = dict(os.environ)
    os.environ.update({name: value for name, value in defaults.items() if name not in saved})
    try:
        yield
    finally:
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved.items() - os.environ.items())
