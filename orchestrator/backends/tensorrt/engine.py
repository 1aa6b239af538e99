"""Running, timing and profiling a TensorRT engine."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable
from math import prod
from statistics import median
from typing import Any

import numpy as np
import tensorrt as trt
from pycuda import driver

from orchestrator.backends.protocol import Engine, EngineLayer, Timer
from orchestrator.backends.tensorrt import cuda
from orchestrator.backends.tensorrt.inspection import parse_layers
from orchestrator.backends.tensorrt.library import LOGGER
from orchestrator.errors import BackendError
from orchestrator.tensors import TensorDict

_NUMPY_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16"}  # the other names differ only in case
_RUNS_IN_FLIGHT = 16  # enqueued back to back, so that the GPU never waits for Python
_PROFILED_RUNS = 20


def to_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(_NUMPY_DTYPE_NAMES.get(dtype.name, dtype.name.lower()))


class _OutputAllocator(trt.IOutputAllocator):
    """Allocates an output with a data-dependent shape, such as the boxes that NMS selects."""

    def __init__(self, name: str) -> None:
        trt.IOutputAllocator.__init__(self)
        self.buffer = cuda.DeviceBuffer(name, 0)
        self.shape: tuple[int, ...] = ()

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        if size > self.buffer.byte_count:
            self.buffer = cuda.DeviceBuffer(name, size)
        return self.buffer.address

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class _LayerProfiler(trt.IProfiler):
    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.timings: dict[str, list[float]] = defaultdict(list)

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.timings[name].append(milliseconds)


class TensorRTEngine(Engine):
    profiles_layers = True
    supports_cuda_graph = True

    def __init__(self, serialized_engine: bytes, dla_core: int | None = None) -> None:
        with cuda.activate_context():
            self._runtime = trt.Runtime(LOGGER)
            if dla_core is not None:
                self._runtime.DLA_core = dla_core
            self._engine = self._runtime.deserialize_cuda_engine(serialized_engine)
            self._context = self._engine and self._engine.create_execution_context()
            if self._context is None:
                raise LOGGER.create_error("could not load the engine")
            self._stream = driver.Stream()
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._dtypes = {name: to_numpy_dtype(self._engine.get_tensor_dtype(name)) for name in names}
        self._input_names = [
            name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        ]
        self._output_names = [name for name in names if name not in self._input_names]
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._buffers: dict[str, cuda.DeviceBuffer] = {}
        self._allocators: dict[str, _OutputAllocator] = {}
        self._lock = threading.Lock()

    def run(self, inputs: TensorDict) -> TensorDict:
        with self._lock, cuda.activate_context():
            self._bind_inputs(inputs)
            self._enqueue_with_transfers(self._enqueue_inference)
            self._stream.synchronize()
            shapes = self._shapes | {name: allocator.shape for name, allocator in self._allocators.items()}
            return {
                name: self._get_output_buffer(name).view_host_array(self._dtypes[name], shapes[name]).copy()
                for name in self._output_names
            }

    def create_timers(self, inputs: TensorDict, *, cuda_graph: bool) -> dict[str, Timer]:
        self.run(inputs)  # the first run after a shape change does setup work that must not be captured
        launch_graph = None
        if cuda_graph and not self._allocators:
            with cuda.activate_context():
                launch_graph = cuda.capture_graph(
                    lambda: self._context.execute_async_v3(self._stream.handle), self._stream
                )
        timers = {"cuda_graph": self._create_timer(launch_graph)} if launch_graph else {}
        timers["enqueue"] = self._create_timer(self._enqueue_inference)
        timers["with_transfers"] = self._create_timer(
            lambda: self._enqueue_with_transfers(launch_graph or self._enqueue_inference)
        )
        return timers

    def inspect_layers(self, inputs: TensorDict) -> list[EngineLayer]:
        """Call this after timing: the profiler cannot be detached, and slows every later run."""
        self.run(inputs)
        self._context.profiler = self._profiler = _LayerProfiler()
        with cuda.activate_context():
            for _ in range(_PROFILED_RUNS):
                self._enqueue_inference()
                self._stream.synchronize()
            inspector = self._engine.create_engine_inspector()
            inspector.execution_context = self._context  # without it, dynamic shapes are reported untyped
            information = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
        median_timings = {name: median(timings) for name, timings in self._profiler.timings.items()}
        return parse_layers(information, median_timings)

    def _bind_inputs(self, inputs: TensorDict) -> None:
        """Write `inputs` to the host buffers, reallocating every buffer if an input's shape has changed."""
        inputs = {name: cuda.cast_input(inputs[name], self._dtypes[name], name) for name in self._input_names}
        if any(self._shapes.get(name) != values.shape for name, values in inputs.items()):
            self._shapes = {}
            for name, values in inputs.items():
                if not self._context.set_input_shape(name, values.shape):
                    raise LOGGER.create_error(f"rejected the shape {list(values.shape)} for input '{name}'")
            for name in [*self._input_names, *self._output_names]:
                self._allocate_tensor(name, tuple(self._context.get_tensor_shape(name)))
        for name, values in inputs.items():
            self._buffers[name].write_host_array(values)

    def _allocate_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        self._shapes[name] = shape
        if -1 in shape:
            self._allocators[name] = _OutputAllocator(name)
            is_bound = self._context.set_output_allocator(name, self._allocators[name])
        else:
            self._buffers[name] = cuda.DeviceBuffer(name, prod(shape) * self._dtypes[name].itemsize)
            is_bound = self._context.set_tensor_address(name, self._buffers[name].address)
        if not is_bound:
            raise BackendError(f"TensorRT rejected the device memory for '{name}'.")

    def _get_output_buffer(self, name: str) -> cuda.DeviceBuffer:
        return self._allocators[name].buffer if name in self._allocators else self._buffers[name]

    def _enqueue_inference(self) -> None:
        if not self._context.execute_async_v3(self._stream.handle):
            raise LOGGER.create_error("could not run the engine")

    def _enqueue_with_transfers(self, enqueue: Callable[[], object]) -> None:
        for name in self._input_names:
            self._buffers[name].copy_to_device(self._stream)
        enqueue()
        for name in self._output_names:
            self._get_output_buffer(name).copy_to_host(self._stream)

    def _create_timer(self, enqueue: Callable[[], object]) -> Timer:
        def time_runs() -> list[float]:
            with cuda.activate_context():
                events = [(driver.Event(), driver.Event()) for _ in range(_RUNS_IN_FLIGHT)]
                for start, end in events:
                    start.record(self._stream)
                    enqueue()
                    end.record(self._stream)
                self._stream.synchronize()
                return [start.time_till(end) for start, end in events]

        return time_runs
