"""The backend that runs a quantized model on ONNX Runtime's integer CPU kernels."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from orchestrator.backends.protocol import (
    Backend,
    BackendConfig,
    BuildResult,
    Engine,
    EngineBuildGroup,
    EngineBuildRequest,
    EngineLayer,
    Timer,
)
from orchestrator.graph.files import link_model, load_model, save_model
from orchestrator.quantization.formats import INT8, INT8_REDUCED_RANGE, WEIGHT_FORMATS
from orchestrator.quantization.integer_kernels import quantize_for_onnxruntime
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import TensorDict

_INTEGER_OP_PREFIXES = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul")
_FLOAT_OUTPUT_OP_PREFIXES = ("Dequantize", "MatMulInteger", "QGemm")


class OnnxRuntimeEngine(Engine):
    def __init__(self, path: Path, thread_count: int) -> None:
        self._path, self._thread_count = path, thread_count
        # Optimizing a deep graph takes seconds, so the session that runs it also reports its fused nodes.
        with TemporaryDirectory() as directory:
            fused_path = Path(directory) / "fused.onnx"
            self._runner = OnnxRuntimeRunner(
                path, thread_count=thread_count, integer_kernels=True, optimized_model_path=fused_path
            )
            self._fused_nodes = load_model(fused_path, load_external_data=False).graph.node

    def run(self, inputs: TensorDict) -> TensorDict:
        return self._runner.run(inputs)

    def create_timers(self, inputs: TensorDict, *, cuda_graph: bool) -> dict[str, Timer]:
        runner = self._runner
        if runner.has_fixed_noise:  # time the random operators that the deployed model runs
            runner = OnnxRuntimeRunner(
                self._path, thread_count=self._thread_count, integer_kernels=True, fixed_noise=False
            )

        def time_run() -> list[float]:
            start_time = time.perf_counter()
            runner.run(inputs)
            return [1000 * (time.perf_counter() - start_time)]

        return {"compute": time_run}

    def inspect_layers(self, inputs: TensorDict) -> list[EngineLayer]:
        integer_tensors: set[str] = set()
        layers = []
        for node in self._fused_nodes:
            has_integer_input = not integer_tensors.isdisjoint(node.input[:1])
            is_integer = has_integer_input or node.op_type.startswith(_INTEGER_OP_PREFIXES)
            has_float_output = node.op_type.startswith(_FLOAT_OUTPUT_OP_PREFIXES)
            if node.op_type == "QuantizeLinear" or (is_integer and not has_float_output):
                integer_tensors.update(node.output)
            layers.append(EngineLayer(node.name, node.op_type, "int8" if is_integer else "fp32"))
        return layers


class OnnxRuntimeBackend(Backend):
    def __init__(self, config: BackendConfig) -> None:
        self._config = config

    def build_engine(
        self, request: EngineBuildRequest, output_directory: Path, group: EngineBuildGroup | None = None
    ) -> BuildResult:
        if request.ranges is None:
            return BuildResult(link_model(request.model_path, output_directory).name)
        model = quantize_for_onnxruntime(
            load_model(request.model_path),
            request.ranges,
            request.precision_plan,
            WEIGHT_FORMATS[self._config.weight_levels],
            request.per_channel_amax,
        )
        return BuildResult(save_model(model, output_directory / "engine.onnx").name)

    def load_engine(self, path: Path) -> OnnxRuntimeEngine:
        return OnnxRuntimeEngine(path, self._config.onnxruntime.threads)


def detect_weight_levels() -> int:
    """Return the largest weight magnitude that this CPU's integer kernels multiply without saturating.

    The range is reduced on x86 without VNNI, where the kernels add pairs of products in 16 bits.
    """
    size, max_activation = 64, np.iinfo(np.uint8).max
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "saturation",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, [size, size])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(np.full((size, size), INT8.max_level, np.int8), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    sums = OnnxRuntimeRunner.from_model(model).run({"x": np.full((size, size), max_activation, np.uint8)})[
        "y"
    ]
    is_exact = (sums == size * max_activation * INT8.max_level).all()
    return (INT8 if is_exact else INT8_REDUCED_RANGE).max_level
