"""A TunedBackend that needs no GPU. Its engine is the ONNX model, run in float arithmetic."""

import os
import shutil

from orchestrator.backends.protocol import EngineLayer
from orchestrator.backends.simulate import SimulatedEngine
from orchestrator.backends.tensorrt.build_policy import TunedBackend
from orchestrator.graph.files import load_model, save_model
from orchestrator.graph.graph import Graph
from orchestrator.quantization.qdq import list_activation_scale_names
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner

ENGINE_FILE = "model.engine"


class FakeEngine(SimulatedEngine):
    profiles_layers = True
    supports_cuda_graph = True

    def __init__(self, path, milliseconds=1.0):
        super().__init__(path)
        self._path, self._milliseconds = path, milliseconds

    def create_timers(self, inputs, *, cuda_graph):
        return {"enqueue": lambda: [self._milliseconds] * 100}

    def inspect_layers(self, inputs):
        is_quantized = list_activation_scale_names(Graph(load_model(self._path)))
        return [EngineLayer("all", "Convolution", "int8" if is_quantized else "fp16")]


class FakeBackend(TunedBackend):
    """Each build creates the file built-PID in `state_directory`."""

    def __init__(self, settings, state_directory):
        super().__init__(settings)
        self._state_directory = state_directory

    def warm_up_builder(self):
        pass

    def compile_engine(self, request, output_directory, timing_cache):
        (self._state_directory / f"built-{os.getpid()}").touch()
        if timing_cache and timing_cache.write_back:
            timing_cache.path.touch()
        return shutil.copyfile(request.qdq_path or request.model_path, output_directory / ENGINE_FILE)

    def build_refittable_engine(
        self, initial_request, final_request, output_directory, timing_cache, process
    ):
        path = self.compile_engine(initial_request, output_directory, timing_cache)
        return self.refit_engine(path, final_request, output_directory)

    def refit_engine(self, engine_path, request, output_directory):
        engine, source = Graph(load_model(engine_path)), Graph(load_model(request.qdq_path))
        for name in self.list_refitted_scales(source):
            engine.initializers[name].CopyFrom(source.initializers[name])
        return save_model(engine.model, output_directory / ENGINE_FILE)

    def list_refitted_scales(self, graph):
        return list_activation_scale_names(graph)

    def load_engine(self, path):
        return FakeEngine(path)

    def create_float_runner(self, model, extra_outputs, example_inputs):
        return OnnxRuntimeRunner.from_model(model, extra_outputs)
