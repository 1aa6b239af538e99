"""Building a serialized engine from an ONNX model. Requires TensorRT, but not PyCUDA."""

import warnings
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import tensorrt as trt

from orchestrator.backends.tensorrt.build_policy import TimingCache
from orchestrator.backends.tensorrt.library import CAPABILITIES, LOGGER
from orchestrator.config.schema import ShapeRange, TensorRTConfig
from orchestrator.errors import ModelError
from orchestrator.graph.decomposition import decompose_unsupported_ops, list_decomposed_nodes
from orchestrator.graph.files import save_model
from orchestrator.graph.graph import list_custom_ops
from orchestrator.graph.masks import clamp_attention_masks
from orchestrator.quantization.fp16 import convert_to_fp16

# If the building thread is preempted between two launches, the delay is counted as the kernel's time.
_TIMINGS_PER_TACTIC = 3


@cache
def get_shared_builder() -> Any:
    """Return the process's only trt.Builder, which takes seconds to load its kernels."""
    return trt.Builder(LOGGER)


class EngineBuilder:
    """The network and builder config of one engine. Call one `parse_` method, then `serialize_engine`."""

    def __init__(self, settings: TensorRTConfig) -> None:
        self._settings, self._has_calibrator = settings, False
        self._is_strongly_typed = CAPABILITIES.is_strongly_typed(settings)
        self._builder = get_shared_builder()
        flags = [trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH] if CAPABILITIES.explicit_batch_flag else []
        flags += [trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED] if self._is_strongly_typed else []
        self._network = self._builder.create_network(sum(1 << int(flag) for flag in flags))
        self._parser = trt.OnnxParser(self._network, LOGGER)  # owns the weights, so must outlive the build
        self._config = self._builder.create_builder_config()
        self._config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if CAPABILITIES.tactic_sources:
            # A source that this version has removed would not have been used, so it is ignored.
            source_names = set(settings.tactic_sources) & set(CAPABILITIES.tactic_sources)
            self._config.set_tactic_sources(
                sum(1 << int(getattr(trt.TacticSource, name.upper())) for name in source_names)
            )
        if CAPABILITIES.min_timing_iterations:
            with warnings.catch_warnings():
                # Deprecated in favour of avg_timing_iterations, but an average includes the preemptions.
                warnings.simplefilter("ignore", DeprecationWarning)
                self._config.min_timing_iterations = _TIMINGS_PER_TACTIC
        if settings.workspace_mb is not None:
            self._config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mb << 20)
        if settings.optimization_level is not None:
            self._config.builder_optimization_level = settings.optimization_level

    def parse_fp32(self, model: onnx.ModelProto, extra_outputs: Collection[str]) -> None:
        """Parse `model` for FP32 without TF32, and mark the float tensors in `extra_outputs` as outputs."""
        self._config.clear_flag(trt.BuilderFlag.TF32)
        self._parse_model(self._decompose_ops(model))
        for layer in self._list_layers():
            for tensor in filter(None, map(layer.get_output, range(layer.num_outputs))):
                if (
                    tensor.name in extra_outputs
                    and tensor.dtype == trt.float32
                    and not tensor.is_network_output
                ):
                    self._network.mark_output(tensor)

    def parse_reduced_precision(
        self,
        model: onnx.ModelProto,
        *,
        int8: bool,
        fp32_nodes: Collection[str],
        fp16_nodes: Collection[str] = (),
    ) -> None:
        """Parse `model` for FP16, and for INT8 if `int8` is set.

        `fp32_nodes` are constrained to FP32. `fp16_nodes` are excluded from implicit quantization.
        """
        model = self._decompose_ops(model)
        fp32_nodes = list_decomposed_nodes(model, fp32_nodes)
        if self._is_strongly_typed:
            self._parse_model(convert_to_fp16(model, fp32_nodes))
            return
        self._parse_model(clamp_attention_masks(model))
        self._config.set_flag(trt.BuilderFlag.FP16)
        if int8:
            self._config.set_flag(trt.BuilderFlag.INT8)
        if self._settings.dla_core is not None:
            self._config.default_device_type = trt.DeviceType.DLA
            self._config.DLA_core = self._settings.dla_core
            self._config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        precisions = dict.fromkeys(fp16_nodes, trt.float16) | dict.fromkeys(fp32_nodes, trt.float32)
        for layer in self._list_layers():
            if layer.name in precisions and layer.get_output(0).dtype == trt.float32:
                layer.precision = precisions[layer.name]
                if layer.name in fp32_nodes:
                    layer.set_output_type(0, trt.float32)
                self._config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)

    def enable_refit(self) -> None:
        self._config.set_flag(trt.BuilderFlag.REFIT)

    def set_calibrator(self, calibrator: Any) -> None:
        """Use `calibrator`, whose batches must have the `opt` shapes passed to `serialize_engine`."""
        self._config.int8_calibrator = calibrator
        # Before fusion every tensor gets a range, so the cache is also valid for other GPUs and for Q/DQ.
        self._config.set_quantization_flag(trt.QuantizationFlag.CALIBRATE_BEFORE_FUSION)
        self._has_calibrator = True

    def serialize_engine(
        self, shapes: Mapping[str, ShapeRange], timing_cache: TimingCache | None = None
    ) -> bytes:
        """Build the engine for the optimization profile `shapes`."""
        cached_timings = (
            timing_cache.path.read_bytes() if timing_cache and timing_cache.path.exists() else b""
        )
        # Added even if every input is static, because an output with a data-dependent shape needs a profile.
        self._config.add_optimization_profile(self._create_profile(shapes))
        if self._has_calibrator:
            self._config.set_calibration_profile(self._create_profile(shapes))
        self._timing_cache = self._config.create_timing_cache(cached_timings)  # must outlive the config's use
        self._config.set_timing_cache(self._timing_cache, False)
        LOGGER.errors.clear()
        serialized_engine = self._builder.build_serialized_network(self._network, self._config)
        if serialized_engine is None:
            raise LOGGER.create_error("could not build the engine")
        if timing_cache is not None and timing_cache.write_back:
            timing_cache.path.write_bytes(bytes(self._timing_cache.serialize()))
        return bytes(serialized_engine)

    def list_inputs(self) -> list[Any]:
        return [self._network.get_input(index) for index in range(self._network.num_inputs)]

    def _list_layers(self) -> list[Any]:
        return [self._network.get_layer(index) for index in range(self._network.num_layers)]

    def _decompose_ops(self, model: onnx.ModelProto) -> onnx.ModelProto:
        return decompose_unsupported_ops(
            model, self._parser.supports_operator, axes_as_inputs=CAPABILITIES.axes_as_inputs
        )

    def _parse_model(self, model: onnx.ModelProto) -> None:
        custom_ops = list_custom_ops(model)
        with TemporaryDirectory() as directory:
            if self._parser.parse_from_file(str(save_model(model, Path(directory) / "model.onnx"))):
                return
        errors = " ".join(self._parser.get_error(index).desc() for index in range(self._parser.num_errors))
        if custom_ops and "plugin" in errors.lower():
            raise ModelError(
                f"TensorRT has no plugin for one of the custom operators {custom_ops}. "
                f"Set model.plugins=[LIBRARY.so] to load it. ({errors})"
            )
        raise ModelError(f"TensorRT {CAPABILITIES.version} cannot parse the model: {errors}")

    def _create_profile(self, shapes: Mapping[str, ShapeRange]) -> Any:
        profile = self._builder.create_optimization_profile()
        for name, shape_range in shapes.items():
            profile.set_shape(name, shape_range.min, shape_range.opt, shape_range.max)
        return profile
