"""When to time tactics, to build from a timing cache, or to refit. Imports no TensorRT.

The first engine of an EngineBuildGroup times the tactics with the GPU locked exclusively. Later engines read
its timing cache, or are refitted if they differ from the first only in their activation scales.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from orchestrator.backends.benchmark import MAX_DRIFT, measure_latency
from orchestrator.backends.protocol import Backend, BuildResult, Engine, EngineBuildGroup, EngineBuildRequest
from orchestrator.backends.tensorrt.isolation import IsolatedProcess
from orchestrator.backends.tensorrt.timing_caches import TIMING_CACHE_FILE, inherit_timing_cache
from orchestrator.config.schema import TensorRTConfig
from orchestrator.errors import BackendError
from orchestrator.graph.files import link_model, load_model, save_model
from orchestrator.quantization.qdq import is_equal_except_activation_scales, perturb_activation_scales
from orchestrator.storage.locks import LockTimeoutError
from orchestrator.storage.store import StoreEntry, StoreKey, link_file
from orchestrator.tensors import Array

_FIRST_ENGINE_FILE = "first.engine"
_FIRST_MODEL_FILE = "qdq.onnx"
_MAX_RELATIVE_ERROR = 1e-3  # of a refitted engine's outputs; different ranges give about 30 times as much
_LATENCY_SECONDS = 0.1
_MAX_LATENCY_ATTEMPTS = 3


@dataclass(frozen=True)
class TimingCache:
    """A file of tactic timings, which a build reads if it exists."""

    path: Path
    write_back: bool = False  # whether the build then updates it


class TunedBackend(Backend):
    """A backend whose builds are slow because they time kernels on the device."""

    def __init__(self, settings: TensorRTConfig) -> None:
        self.settings = settings

    def build_engine(
        self, request: EngineBuildRequest, output_directory: Path, group: EngineBuildGroup | None = None
    ) -> BuildResult:
        if group is None:
            return BuildResult(self.compile_engine(request, output_directory, None).name)
        return _GroupBuild(self, group, request, output_directory).build_engine()

    @abstractmethod
    def warm_up_builder(self) -> None:
        """Do the slow initialization of the process's first build, which needs no exclusive lock."""

    @abstractmethod
    def compile_engine(
        self, request: EngineBuildRequest, output_directory: Path, timing_cache: TimingCache | None
    ) -> Path:
        """Run the builder, and return the path of the engine."""

    @abstractmethod
    def build_refittable_engine(
        self,
        initial_request: EngineBuildRequest,
        final_request: EngineBuildRequest,
        output_directory: Path,
        timing_cache: TimingCache,
        process: IsolatedProcess,
    ) -> Path:
        """In `process`, build a refittable engine for `initial_request` and refit it to `final_request`."""

    @abstractmethod
    def refit_engine(self, engine_path: Path, request: EngineBuildRequest, output_directory: Path) -> Path:
        """Write a copy of the refittable engine at `engine_path`, with the scales of `request.qdq_path`."""


class _TemplateNotNeededError(Exception):
    """Exits the template stage without storing an entry."""


class _GroupBuild:
    """The build of one engine of a group. It uses two store entries, which the group's steps share.

    `tactics` holds the timing cache and, if refitting is enabled, the first engine and its Q/DQ model. Its
    value is the group's timing_cache_key. `template` holds that model and the refittable engine. Its value is
    that engine's file name, or None if the refit failed validation.
    """

    def __init__(
        self,
        backend: TunedBackend,
        group: EngineBuildGroup,
        request: EngineBuildRequest,
        output_directory: Path,
    ) -> None:
        self._backend, self._group, self._context = backend, group, group.context
        self._request, self._output_directory = request, output_directory
        settings = backend.settings
        self._can_refit = settings.refit and settings.mode == "explicit" and request.qdq_path is not None
        self._first_engine_path: Path | None = None  # set if this engine is the group's first

    def build_engine(self) -> BuildResult:
        # While another step runs the first build, warm up the builder that will be needed after it.
        if not self._can_refit:
            self._backend.warm_up_builder()
        elif self._context.store.is_in_progress(self._group.tactics_key):
            self._get_template_entry()
        tactics = self._get_tactics_entry()
        if self._first_engine_path:
            return BuildResult(self._first_engine_path.name)
        if self._can_refit and (path := self._refit_template()):
            return BuildResult(path.name, refitted=True)
        timing_cache = TimingCache(tactics.directory / TIMING_CACHE_FILE)
        return BuildResult(
            self._backend.compile_engine(self._request, self._output_directory, timing_cache).name
        )

    def _run_stage(self, key: StoreKey, compute_entry: Callable[[Path], object]) -> StoreEntry:
        self._group.on_entry_used(key)
        return self._context.run_cached_stage(key, compute_entry)

    def _get_tactics_entry(self) -> StoreEntry:
        """Return the group's timing cache. If there is none, create it by building this engine."""

        def build_first_engine(entry_directory: Path) -> str:
            self._backend.warm_up_builder()
            self._context.announce_stage("build")
            # Other work on the GPU would distort the timings by which tactics are selected.
            locks.enter_context(self._context.lock_device_exclusive())
            timing_cache = TimingCache(entry_directory / TIMING_CACHE_FILE, write_back=True)
            store, kind = self._context.store, self._group.tactics_key.kind
            inherit_timing_cache(store, kind, self._group.timing_cache_key, entry_directory)
            path = self._backend.compile_engine(self._request, self._output_directory, timing_cache)
            self._first_engine_path = path
            if self._can_refit:
                link_model(_get_qdq_path(self._request), entry_directory)
                link_file(path, entry_directory / _FIRST_ENGINE_FILE)
            return self._group.timing_cache_key

        with ExitStack() as locks:  # held until the entry is stored, so that the next first build can copy it
            return self._run_stage(self._group.tactics_key, build_first_engine)

    def _refit_template(self) -> Path | None:
        """Return the refitted engine, or None if the engine must be built."""
        template = self._get_template_entry()
        if (
            template
            and isinstance(name := template.decode_value(object), str)
            and self._is_compatible(template)
        ):
            try:
                return self._backend.refit_engine(
                    template.directory / name, self._request, self._output_directory
                )
            except (
                BackendError
            ) as error:  # for example, two scales that were equal in the template are merged
                print(f"The refit failed, so the engine is built: {error}")
        return None

    def _get_template_entry(self) -> StoreEntry | None:
        """Return the group's template. A missing one is created only if this engine could use it."""

        def build_template(entry_directory: Path) -> str | None:
            with TemporaryDirectory() as work_directory, closing(IsolatedProcess()) as process:
                if self._context.store.is_in_progress(self._group.tactics_key):
                    process.run_warm_up(self._backend.warm_up_builder)
                tactics = self._get_tactics_entry()
                if self._first_engine_path or not self._is_compatible(tactics):
                    raise _TemplateNotNeededError
                first_model_path = link_model(tactics.directory / _FIRST_MODEL_FILE, entry_directory)
                path = self._build_validated_template(
                    process, tactics, first_model_path, Path(work_directory)
                )
                if path is None:
                    return None
                link_file(path, entry_directory / path.name)
                return path.name

        try:
            return self._run_stage(self._group.template_key, build_template)
        except _TemplateNotNeededError:
            self._context.announce_stage("build")
            return None

    def _build_validated_template(
        self, process: IsolatedProcess, tactics: StoreEntry, first_model_path: Path, work_directory: Path
    ) -> Path | None:
        """Build with every scale perturbed, refit to the first model's scales, and expect the first engine.

        A refit can report success and change nothing, and a refittable engine can be slow or incorrect.
        """
        # Perturb the first model and no other: which of its scales are equal limits all later refits.
        perturbed_model_path = save_model(
            perturb_activation_scales(load_model(first_model_path)), work_directory / _FIRST_MODEL_FILE
        )
        try:
            path = self._backend.build_refittable_engine(
                replace(self._request, qdq_path=perturbed_model_path),
                replace(self._request, qdq_path=first_model_path),
                work_directory,
                TimingCache(tactics.directory / TIMING_CACHE_FILE),
                process,
            )
            self._validate_refit(
                self._backend.load_engine(path),
                self._backend.load_engine(tactics.directory / _FIRST_ENGINE_FILE),
            )
        except LockTimeoutError:  # says nothing about the refit, so it must not be stored
            raise
        except Exception as error:  # refitting is an optimization, so any failure falls back to building
            print(f"This model's engines are built, not refitted: {error}")
            return None
        return path

    def _validate_refit(self, refitted_engine: Engine, built_engine: Engine) -> None:
        """Raise BackendError unless `refitted_engine` matches `built_engine` in outputs and latency."""
        inputs = self._group.example_inputs
        actual_outputs, expected_outputs = refitted_engine.run(inputs), built_engine.run(inputs)
        for name, expected in expected_outputs.items():
            if not _is_close(actual_outputs[name].astype(float), expected.astype(float)):
                raise BackendError(f"output '{name}' of the refitted engine differs from the built engine's.")
        primary_timers = [
            next(iter(engine.create_timers(inputs, cuda_graph=True).values()))
            for engine in (refitted_engine, built_engine)
        ]
        with self._context.lock_device_exclusive():
            for _ in range(_MAX_LATENCY_ATTEMPTS):  # the result is stored, so one outlier must not decide it
                refitted_ms, built_ms = (
                    measure_latency(timer, _LATENCY_SECONDS)["latency_p50_ms"] for timer in primary_timers
                )
                if refitted_ms <= (1 + MAX_DRIFT) * built_ms:
                    return
        raise BackendError(
            f"the refitted engine is slow: expected {built_ms:.3g} ms, got {refitted_ms:.3g} ms."
        )

    def _is_compatible(self, entry: StoreEntry) -> bool:
        """Return whether the requested model differs from the one in `entry` only in activation scales."""
        first_model = load_model(entry.directory / _FIRST_MODEL_FILE)
        return is_equal_except_activation_scales(first_model, load_model(_get_qdq_path(self._request)))


def _get_qdq_path(request: EngineBuildRequest) -> Path:
    assert request.qdq_path is not None
    return request.qdq_path


def _is_close(actual: Array, expected: Array) -> bool:
    """False for empty or constant outputs, which would match with any scales."""
    if actual.shape != expected.shape or not expected.size or not np.ptp(expected):
        return False
    return bool(np.linalg.norm(actual - expected) <= _MAX_RELATIVE_ERROR * np.linalg.norm(expected))
