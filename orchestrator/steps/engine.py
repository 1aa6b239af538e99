"""The stages that trials and baselines share: build, evaluate and time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from orchestrator.backends import get_backend
from orchestrator.backends.benchmark import benchmark_engine
from orchestrator.backends.protocol import Backend, BuildResult, Engine, EngineBuildGroup, EngineBuildRequest
from orchestrator.backends.shapes import (
    create_optimization_profile,
    generate_random_inputs,
    resolve_batch_size,
)
from orchestrator.config.schema import ShapeRange
from orchestrator.data.loader import BatchLoader
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.ground_truth import EvaluationSet
from orchestrator.evaluation.reference import ReferenceResult, evaluate_model
from orchestrator.steps.context import StepContext
from orchestrator.steps.entries import LoadResult, PrepareResult
from orchestrator.steps.evaluation import create_evaluation_config, open_evaluation_set
from orchestrator.steps.messages import LOG_FILE, RunResult
from orchestrator.steps.registry import compute_key
from orchestrator.steps.specs import EngineSpec
from orchestrator.storage.hashing import compute_digest
from orchestrator.storage.store import StoreEntry, StoreKey
from orchestrator.tensors import TensorDict

LAYERS_FILE = "layers.json"
PREDICTIONS_FILE = "predictions.npz"


@dataclass(frozen=True)
class TimingResult:
    """The stored value of the time stage."""

    metrics: dict[str, float]
    notes: list[str]


class EnginePipeline:
    """Runs one engine's stages. Collects its artifacts in `output_directory`, and its metrics in `result`.

    The backend is opened, and the engine loaded, only by a stage that the store lacks.
    """

    def __init__(self, context: StepContext, spec: EngineSpec, output_directory: Path) -> None:
        self._context, self._spec, self._output_directory = context, spec, output_directory
        self.capabilities = get_backend(spec.backend_config.backend).capabilities
        self.prepared_entry = context.get_entry(spec.prepared)
        prepared = self.prepared_entry.decode_value(PrepareResult)
        self.signature = prepared.signature
        self._batch_size = resolve_batch_size(self.signature, spec.batch_size, spec.shapes)
        self._evaluation_set: EvaluationSet | None = None
        self.load_result: LoadResult | None = None
        if spec.samples is not None:
            self._evaluation_set, self.load_result = open_evaluation_set(
                context, spec.samples, self.signature
            )
        self.result = RunResult(params={"batch_size": self._batch_size}, notes=list(prepared.notes))
        # Both are set by build_engine.
        self._engine_path: Path
        self._engine_identity: object

    @cached_property
    def _backend(self) -> Backend:
        return self._context.open_backend(self._spec.backend_config, self._spec.plugins)

    @cached_property
    def _engine(self) -> Engine:
        return self._backend.load_engine(self._engine_path)

    @cached_property
    def _example_inputs(self) -> TensorDict:
        if self._evaluation_set is None:
            return generate_random_inputs(self.signature, self._batch_size, self._spec.shapes)
        dataset = self._evaluation_set.dataset
        return BatchLoader(dataset, range(len(dataset)), self._batch_size)[0].inputs

    @cached_property
    def optimization_profile(self) -> dict[str, ShapeRange]:
        if not self.capabilities.shape_specific_engines:
            return {}
        return create_optimization_profile(self._example_inputs, self._spec.shapes)

    def run_stage(
        self, key: StoreKey, compute_entry: Callable[[Path], object], **artifacts: str
    ) -> StoreEntry:
        """Compute or reuse a stage's entry, and add its files `artifacts` (role -> file name) to the run."""
        entry = self._context.run_cached_stage(key, compute_entry)
        self.result.stages.append(key)
        self.result.metrics[f"seconds_{key.kind}"] = entry.manifest.seconds
        self.add_artifacts(entry, **artifacts)
        return entry

    def add_artifacts(self, entry: StoreEntry, **artifacts: str) -> None:
        for role, name in artifacts.items():
            if not (self._output_directory / name).exists():
                entry.link_into(self._output_directory, name)
            self.result.artifacts[role] = name

    def build_engine(
        self,
        create_request: Callable[[Path], EngineBuildRequest],
        *,
        identity: object,
        group_identity: object,
    ) -> StoreEntry:
        """Run the build stage.

        Args:
            create_request: Called with the stage's directory.
            identity: What the engine is built from, for its key.
            group_identity: Equal for engines of this model that have the same layers.
        """
        spec = self._spec
        settings = (spec.backend_config, spec.plugins, self.optimization_profile)

        def compute_entry(directory: Path) -> BuildResult:
            group = None
            if self.capabilities.tunes_tactics:
                tactics_key = compute_key("tactics", spec.prepared, *settings, group_identity)
                group = EngineBuildGroup(
                    self._context,
                    tactics_key,
                    template_key=compute_key("template", tactics_key),
                    timing_cache_key=compute_digest(*settings, self.signature),
                    example_inputs=self._example_inputs,
                    on_entry_used=self.result.stages.append,
                )
            return self._backend.build_engine(create_request(directory), directory, group)

        entry = self.run_stage(compute_key("build", *settings, identity), compute_entry)
        build = entry.decode_value(BuildResult)
        self._engine_path = entry.directory / build.name
        self._engine_identity = (spec.backend_config, spec.plugins, entry.get_digests(build.name))
        if self.capabilities.tunes_tactics:
            self.result.metrics["refitted"] = float(build.refitted)
        self.add_artifacts(entry, engine=build.name)
        engine_bytes = sum(
            state.size for name, state in entry.manifest.files.items() if name.startswith(build.name)
        )
        self.result.metrics["engine_size_mb"] = engine_bytes / 1e6
        return entry

    def evaluate_engine(self, *, is_reference: bool = False) -> None:
        """Run the evaluate stage. With `is_reference`, the engine's outputs are those of the reference."""
        spec, evaluation_set = self._spec, self._evaluation_set
        if evaluation_set is None or self.load_result is None or spec.reference is None:
            self.result.notes.append("There is no data to score the engine on, so its accuracy is unknown.")
            return
        reference_entry = self._context.get_entry(spec.reference)
        reference = reference_entry.decode_value(ReferenceResult)
        batch_size = (
            self._batch_size if self.capabilities.shape_specific_engines else self.signature.fixed_batch or 1
        )

        def compute_entry(directory: Path) -> dict[str, float]:
            result = evaluate_model(
                None if is_reference else self._engine,
                batch_size,
                create_evaluation_config(self._context, spec.evaluation)
                if spec.evaluation
                else EvaluationConfig(),
                evaluation_set,
                self.signature,
                reference_entry.directory,
                reference,
                self._context.report_progress,
            )
            result.save_predictions(directory / PREDICTIONS_FILE)
            return result.metrics

        key = compute_key("evaluate", self._engine_identity, spec.reference, batch_size)
        entry = self.run_stage(key, compute_entry, predictions=PREDICTIONS_FILE)
        self.result.metrics |= entry.decode_value(dict[str, float])
        self.result.notes += self.load_result.notes + reference.notes

    def time_engine(self) -> None:
        """Run the time stage, if the backend measures latency."""
        if not self.capabilities.measures_latency:
            return
        spec = self._spec

        def compute_entry(directory: Path) -> TimingResult:
            benchmark = benchmark_engine(
                self._engine,
                self._example_inputs,
                batch_size=self._batch_size,
                seconds=spec.timing.seconds,
                cuda_graph=spec.timing.cuda_graph,
                device_lock=self._context.lock_device_exclusive(release_gpu=True),
            )
            (directory / LAYERS_FILE).write_bytes(msgspec.json.encode(benchmark.layers))
            return TimingResult(benchmark.metrics, benchmark.notes)

        key = compute_key("time", self._engine_identity, spec.samples, self._batch_size, spec.timing)
        timing = self.run_stage(key, compute_entry, layers=LAYERS_FILE).decode_value(TimingResult)
        self.result.metrics |= timing.metrics
        self.result.notes += timing.notes

    def finalize_result(self) -> RunResult:
        """Add the step's log to the artifacts, and return the run's stored value."""
        self._context.save_log(self._output_directory / LOG_FILE)
        self.result.artifacts["log"] = LOG_FILE
        return self.result
