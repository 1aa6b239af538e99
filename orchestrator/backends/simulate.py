"""The backend that predicts TensorRT's accuracy by running its Q/DQ model in float arithmetic."""

from pathlib import Path

from orchestrator.backends.protocol import Backend, BuildResult, Engine, EngineBuildGroup, EngineBuildRequest
from orchestrator.graph.files import link_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import TensorDict


class SimulatedEngine(Engine):
    def __init__(self, path: Path) -> None:
        self._runner = OnnxRuntimeRunner(path)

    def run(self, inputs: TensorDict) -> TensorDict:
        return self._runner.run(inputs)


class SimulateBackend(Backend):
    def build_engine(
        self, request: EngineBuildRequest, output_directory: Path, group: EngineBuildGroup | None = None
    ) -> BuildResult:
        return BuildResult(link_model(request.qdq_path or request.model_path, output_directory).name)

    def load_engine(self, path: Path) -> SimulatedEngine:
        return SimulatedEngine(path)
