"""Running a model on the CPU with ONNX Runtime."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx import TensorProto, numpy_helper

from orchestrator.errors import ModelError
from orchestrator.graph.files import load_model, save_model
from orchestrator.graph.graph import list_custom_ops
from orchestrator.graph.noise import RANDOM_MODEL_KEY, fix_noise, has_fixable_noise
from orchestrator.process import apply_environment_defaults
from orchestrator.tensors import TensorDict

with apply_environment_defaults():  # ONNX Runtime reads its telemetry switch once, on import
    import onnxruntime

_MIN_EXTERNAL_ELEMENTS = 1 << 14  # smaller initializers stay inline, because shape inference must read them


class OnnxRuntimeRunner:
    """A thread-safe ModelRunner. Concurrent calls give more throughput than intra-op threads.

    Attributes:
        output_names: The keys of the result of `run`.
        has_fixed_noise: Whether random operators of the file were replaced.
    """

    def __init__(
        self,
        path: Path,
        *,
        thread_count: int = 1,
        integer_kernels: bool = False,
        optimized_model_path: Path | None = None,
        external_initializers: TensorDict | None = None,
        fixed_noise: bool = True,
        profile_prefix: Path | None = None,
    ) -> None:
        """Load the ONNX file at `path`.

        Args:
            thread_count: The number of intra-op threads.
            integer_kernels: Fuse Q/DQ pairs into integer kernels instead of simulating them in float.
            optimized_model_path: Where to write the optimized graph, before any noise is fixed.
            external_initializers: The values of the initializers that the file only declares.
            fixed_noise: Give the random operators of a prepared model the same values in every run, so that
                its outputs can be compared with another model's. Use False for statistics and latency.
            profile_prefix: Profile the unoptimized graph, to a file whose path starts with this.
        """
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 4  # errors are raised as exceptions
        if not integer_kernels:
            # ONNX Runtime's Q/DQ optimizations would change the arithmetic that is being simulated.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if optimized_model_path is not None:
            options.optimized_model_filepath = str(optimized_model_path)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "weights"
            )
        if profile_prefix is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")  # it hides weights' shapes
        if external_initializers:
            # These must stay alive until the session, which copies them, has been created.
            ort_values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, external_initializers.values()))
            options.add_external_initializers(list(external_initializers), ort_values)
        self._session = _create_session(path, options)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.has_fixed_noise = fixed_noise and RANDOM_MODEL_KEY in metadata
        if self.has_fixed_noise:
            options.optimized_model_filepath = ""
            with TemporaryDirectory() as directory:
                fixed_path = save_model(fix_noise(load_model(path)), Path(directory) / "model.onnx")
                self._session = _create_session(fixed_path, options)
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    @classmethod
    def from_model(
        cls,
        model: onnx.ModelProto,
        extra_outputs: Iterable[str] = (),
        *,
        fixed_noise: bool = True,
        profile_prefix: Path | None = None,
    ) -> "OnnxRuntimeRunner":
        """Create a runner that returns the intermediate tensors `extra_outputs` after the model's outputs."""
        stripped, initializers = _split_initializers(model)
        if fixed_noise and has_fixable_noise(stripped):
            stripped = fix_noise(stripped)
        io_names = {value.name for value in [*model.graph.input, *model.graph.output]}
        stripped.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in extra_outputs if name not in io_names
        )
        with TemporaryDirectory() as directory:
            path = save_model(stripped, Path(directory) / "model.onnx")
            return cls(
                path, external_initializers=initializers, fixed_noise=False, profile_prefix=profile_prefix
            )

    def end_profiling(self) -> Path:
        """Write the profile of all runs so far, in Chrome's trace format, and return its path."""
        return Path(self._session.end_profiling())

    def run(self, inputs: TensorDict) -> TensorDict:
        try:
            return dict(zip(self.output_names, self._session.run(None, inputs), strict=True))
        except Exception as error:
            shapes = {name: list(values.shape) for name, values in inputs.items()}
            hint = ""
            if "indices element out of data bounds" in str(error):
                hint = " An id is outside the model's embedding table: does the tokenizer match the model?"
            raise ModelError(f"ONNX Runtime cannot run the model on inputs {shapes}: {error}{hint}") from None


def _create_session(path: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise ModelError(f"ONNX Runtime cannot load the model: {error}") from None


def create_float_runner(
    model: onnx.ModelProto, extra_outputs: Iterable[str] = (), *, fixed_noise: bool = True
) -> OnnxRuntimeRunner:
    """Create a runner for a user's FP32 model. If custom operators prevent that, the error names them."""
    try:
        return OnnxRuntimeRunner.from_model(model, extra_outputs, fixed_noise=fixed_noise)
    except ModelError:
        if custom_ops := list_custom_ops(model):
            raise ModelError(
                f"the model has the custom operators {custom_ops}, which only TensorRT can run. "
                "Use backend=tensorrt, with model.plugins=[LIBRARY.so] unless TensorRT ships them."
            ) from None
        raise


def _split_initializers(model: onnx.ModelProto) -> tuple[onnx.ModelProto, TensorDict]:
    """Return a copy of `model` without its large FP32 initializers, and their values.

    Serializing them would take seconds and double their memory.
    """

    def get_fields(message: Any, excluded_field: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != excluded_field}

    stripped = onnx.ModelProto(
        **get_fields(model, "graph"), graph=onnx.GraphProto(**get_fields(model.graph, "initializer"))
    )
    # ONNX Runtime rejects an external initializer that no node of the main graph consumes.
    consumed_names = {name for node in model.graph.node for name in node.input}
    initializers = {}
    for tensor in model.graph.initializer:
        if (
            tensor.name in consumed_names
            and prod(tensor.dims) >= _MIN_EXTERNAL_ELEMENTS
            and tensor.data_type == TensorProto.FLOAT
        ):
            initializers[tensor.name] = numpy_helper.to_array(tensor)
            placeholder = stripped.graph.initializer.add(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type
            )
            placeholder.data_location = TensorProto.EXTERNAL
            placeholder.external_data.add(key="location", value="memory")
        else:
            stripped.graph.initializer.append(tensor)
    return stripped, initializers
