"""The interface through which calibration, repair and evaluation run a model."""

from typing import Protocol

from orchestrator.tensors import TensorDict


class ModelRunner(Protocol):
    def run(self, inputs: TensorDict) -> TensorDict:
        """Run one batch and return the outputs by name. Several threads may call this concurrently."""
