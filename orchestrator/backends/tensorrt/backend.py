"""The TensorRT backend, which builds from a Q/DQ model, a calibration cache or a native calibrator."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx

from orchestrator.backends.protocol import EngineBuildRequest, GpuInfo, NativeCalibration
from orchestrator.backends.shapes import create_optimization_profile
from orchestrator.backends.tensorrt import cuda
from orchestrator.backends.tensorrt.build_policy import TimingCache, TunedBackend
from orchestrator.backends.tensorrt.builder import EngineBuilder, get_shared_builder
from orchestrator.backends.tensorrt.calibrators import CachedCalibration, CalibrationDataReader
from orchestrator.backends.tensorrt.engine import TensorRTEngine, to_numpy_dtype
from orchestrator.backends.tensorrt.isolation import IsolatedProcess
from orchestrator.backends.tensorrt.library import CAPABILITIES, count_dla_cores, load_plugins
from orchestrator.backends.tensorrt.refit import refit_serialized_engine
from orchestrator.config.schema import TensorRTConfig
from orchestrator.graph.files import load_model
from orchestrator.quantization.cache import format_cache_header, read_cache
from orchestrator.tensors import TensorDict


class TensorRTProbe:
    """Implements GpuProbe."""

    def describe_gpu(self) -> GpuInfo:
        with cuda.activate_context():
            pci_bus_id, hardware = cuda.query_device()
            return GpuInfo(
                lock_name=f"gpu-{pci_bus_id}",
                uuid=cuda.query_device_uuid(0),
                visible_uuids=self.list_gpu_uuids(),
                hardware=hardware,
                versions={"tensorrt": CAPABILITIES.version, "pycuda": metadata.version("pycuda")},
                tensorrt=CAPABILITIES,
                dla_core_count=count_dla_cores(),
            )

    def list_gpu_uuids(self) -> list[str]:
        return cuda.list_device_uuids()


class TensorRTBackend(TunedBackend):
    def __init__(self, settings: TensorRTConfig, plugin_paths: list[Path]) -> None:
        super().__init__(settings)
        self._plugin_paths = plugin_paths
        with cuda.activate_context():
            load_plugins(plugin_paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self._plugin_paths)  # so that an IsolatedProcess loads the plugins

    def warm_up_builder(self) -> None:
        with cuda.activate_context():
            get_shared_builder()

    def compile_engine(
        self, request: EngineBuildRequest, output_directory: Path, timing_cache: TimingCache | None
    ) -> Path:
        with cuda.activate_context():
            if request.native is not None:
                engine = self._build_with_native_calibrator(request, request.native, timing_cache)
            elif request.cache_path is not None and self.settings.mode == "implicit":
                engine = self._build_from_cache(request, request.cache_path, timing_cache)
            else:
                engine = self._build_explicit(request, timing_cache)
        return _save_engine(engine, output_directory)

    def build_refittable_engine(
        self,
        initial_request: EngineBuildRequest,
        final_request: EngineBuildRequest,
        output_directory: Path,
        timing_cache: TimingCache,
        process: IsolatedProcess,
    ) -> Path:
        # An unsupported refit can end in a segfault, which must not fail the trial.
        build = partial(self._build_and_refit, initial_request, final_request, output_directory, timing_cache)
        return process.call_function(build, "TensorRT crashed on a refittable engine.")

    def refit_engine(self, engine_path: Path, request: EngineBuildRequest, output_directory: Path) -> Path:
        assert request.qdq_path is not None
        model, strongly_typed = load_model(request.qdq_path), CAPABILITIES.is_strongly_typed(self.settings)
        with cuda.activate_context():
            engine = refit_serialized_engine(
                engine_path.read_bytes(),
                model,
                request.precision_plan.fp32_nodes,
                strongly_typed=strongly_typed,
            )
        return _save_engine(engine, output_directory)

    def load_engine(self, path: Path) -> TensorRTEngine:
        return TensorRTEngine(path.read_bytes(), self.settings.dla_core)

    def create_float_runner(
        self, model: onnx.ModelProto, extra_outputs: Collection[str], example_inputs: TensorDict
    ) -> TensorRTEngine:
        with cuda.activate_context():
            builder = EngineBuilder(self.settings)
            builder.parse_fp32(model, extra_outputs)
            return TensorRTEngine(builder.serialize_engine(create_optimization_profile(example_inputs)))

    def _build_explicit(
        self, request: EngineBuildRequest, timing_cache: TimingCache | None, *, refittable: bool = False
    ) -> bytes:
        builder = EngineBuilder(self.settings)
        builder.parse_reduced_precision(
            load_model(request.qdq_path or request.model_path),
            int8=request.qdq_path is not None,
            fp32_nodes=request.precision_plan.fp32_nodes,
        )
        if refittable:
            builder.enable_refit()
        return builder.serialize_engine(request.shapes, timing_cache)

    def _build_and_refit(
        self,
        initial_request: EngineBuildRequest,
        final_request: EngineBuildRequest,
        output_directory: Path,
        timing_cache: TimingCache,
    ) -> Path:
        with cuda.activate_context():
            path = _save_engine(
                self._build_explicit(initial_request, timing_cache, refittable=True), output_directory
            )
        # Refit twice, because trials will refit an engine that has already been refitted.
        path = self.refit_engine(path, initial_request, output_directory)
        return self.refit_engine(path, final_request, output_directory)

    def _build_with_native_calibrator(
        self, request: EngineBuildRequest, native: NativeCalibration, timing_cache: TimingCache | None
    ) -> bytes:
        calibration_shapes = create_optimization_profile(native.load_batch(native.batches[0]))
        if calibration_shapes == request.shapes:
            return _build_implicit(self.settings, request, CalibrationDataReader(native), timing_cache)
        # If the calibration profile differs from the engine's, TensorRT 8.5 silently truncates each batch to
        # the engine's batch size. So calibrate in an engine of the batches' shape, and keep only its cache.
        _build_implicit(
            replace(self.settings, optimization_level=0 if CAPABILITIES.optimization_level else None),
            replace(request, shapes=calibration_shapes),
            CalibrationDataReader(native),
            timing_cache and replace(timing_cache, path=timing_cache.path.with_suffix(".calibration")),
        )
        return self._build_from_cache(request, native.cache_path, timing_cache)

    def _build_from_cache(
        self, request: EngineBuildRequest, cache_path: Path, timing_cache: TimingCache | None
    ) -> bytes:
        cache = read_cache(cache_path)
        # TensorRT ignores a cache from another version or calibrator, and DLA accepts only Entropy2's.
        algorithm = "minmax" if "MinMax" in cache.header and self.settings.dla_core is None else "entropy2"
        cache_text = replace(cache, header=format_cache_header(algorithm, CAPABILITIES.version)).to_text()
        reader = CalibrationDataReader(CachedCalibration(algorithm, cache_text.encode()))
        return _build_implicit(self.settings, request, reader, timing_cache)


def _build_implicit(
    settings: TensorRTConfig,
    request: EngineBuildRequest,
    reader: CalibrationDataReader,
    timing_cache: TimingCache | None,
) -> bytes:
    builder, model, plan = EngineBuilder(settings), load_model(request.model_path), request.precision_plan
    builder.parse_reduced_precision(
        model, int8=True, fp32_nodes=plan.fp32_nodes, fp16_nodes=plan.float_layers
    )
    input_dtypes = {tensor.name: to_numpy_dtype(tensor.dtype) for tensor in builder.list_inputs()}
    calibrator = reader.create_calibrator(input_dtypes)  # referenced until the build ends
    builder.set_calibrator(calibrator)
    try:
        engine = builder.serialize_engine(request.shapes, timing_cache)
    finally:
        reader.raise_deferred_error()  # takes precedence, because it is the cause of a failed build
    reader.save_cache()
    return engine


def _save_engine(serialized_engine: bytes, output_directory: Path) -> Path:
    path = output_directory / "model.engine"
    path.write_bytes(serialized_engine)
    return path
