"""The trial step (a quantized engine) and the baseline step (the float engine that it is compared with)."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from orchestrator.backends.protocol import EngineBuildRequest, NativeCalibration
from orchestrator.data.loader import BatchLoader
from orchestrator.errors import DataError
from orchestrator.evaluation.reference import ReferenceResult
from orchestrator.graph.files import load_model
from orchestrator.graph.graph import Graph
from orchestrator.quantization.cache import read_cache
from orchestrator.quantization.fp16 import find_fp32_nodes
from orchestrator.quantization.histogram import Histogram, get_amax_by_tensor, load_histograms
from orchestrator.quantization.plan import PrecisionPlan, resolve_precision_plan
from orchestrator.quantization.quantize import (
    CACHE_FILENAME,
    DIAGNOSIS_FILENAME,
    QDQ_FILENAME,
    QuantizationSummary,
    quantize_model,
)
from orchestrator.steps.context import StepContext
from orchestrator.steps.data import open_calibration_data
from orchestrator.steps.engine import EnginePipeline
from orchestrator.steps.entries import (
    HISTOGRAMS_FILE,
    MODEL_FILE,
    RANKING_FILE,
    RepairResult,
    StatisticsResult,
)
from orchestrator.steps.messages import RunResult
from orchestrator.steps.registry import compute_key, compute_step_key
from orchestrator.steps.specs import BaselineSpec, TrialSpec
from orchestrator.storage.store import StoreEntry

_MAX_DEFAULT_NATIVE_BATCH_SIZE = 32


def run_baseline_step(context: StepContext, spec: BaselineSpec) -> None:
    def compute_entry(directory: Path) -> RunResult:
        pipeline = EnginePipeline(context, spec.engine, directory)
        model_path = pipeline.prepared_entry.directory / MODEL_FILE
        is_fp32, fp32_nodes = pipeline.capabilities.float_precision == "fp32", []
        if not is_fp32:
            histograms = _load_entry_histograms(
                context.get_entry(spec.statistics) if spec.statistics else None
            )
            fp32_nodes = find_fp32_nodes(Graph(load_model(model_path)), get_amax_by_tensor(histograms))
        request = EngineBuildRequest(
            model_path, pipeline.optimization_profile, PrecisionPlan(fp32_nodes=fp32_nodes)
        )
        pipeline.build_engine(
            lambda _: request,
            identity=(pipeline.prepared_entry.get_digests(MODEL_FILE), fp32_nodes),
            group_identity=("float", fp32_nodes),
        )
        if spec.converted:
            pipeline.add_artifacts(pipeline.prepared_entry, model=MODEL_FILE)
        pipeline.evaluate_engine(is_reference=is_fp32)
        pipeline.time_engine()
        return pipeline.finalize_result()

    context.run_cached_stage(compute_step_key(spec), compute_entry)


def run_trial_step(context: StepContext, spec: TrialSpec) -> None:
    context.run_cached_stage(
        compute_step_key(spec), lambda directory: _TrialStages(context, spec, directory).run_stages()
    )


class _TrialStages:
    """Quantizes a model, and passes it through an EnginePipeline."""

    def __init__(self, context: StepContext, spec: TrialSpec, output_directory: Path) -> None:
        self._context, self._spec = context, spec
        self._pipeline = EnginePipeline(context, spec.engine, output_directory)
        self._repair_entry = context.get_entry(spec.repair) if spec.repair else None
        self._statistics_entry = context.get_entry(spec.statistics) if spec.statistics else None
        # A repaired model replaces the prepared one, and has its own histograms.
        self._histograms_entry = self._repair_entry or self._statistics_entry
        model_entry = self._repair_entry or self._pipeline.prepared_entry
        self._model_path = model_entry.directory / MODEL_FILE
        self._model_digests = model_entry.get_digests(MODEL_FILE)

    @cached_property
    def _histograms(self) -> dict[str, Histogram]:
        return _load_entry_histograms(self._histograms_entry)

    def run_stages(self) -> RunResult:
        pipeline = self._pipeline
        summary = self._quantize_and_build().decode_value(QuantizationSummary)
        if self._spec.rank_layers and self._repair_entry is None:
            self._run_rank_stage(summary)
        pipeline.evaluate_engine()
        pipeline.time_engine()
        self._record_quantization(summary)
        return pipeline.finalize_result()

    def _quantize_and_build(self) -> StoreEntry:
        """Return the entry of the quantize stage."""
        spec, pipeline = self._spec, self._pipeline
        if spec.calib.native:  # the build writes the calibration cache, so it comes first
            build = self._build_with_native_calibrator()
            cache_path, cache_digests = build.directory / CACHE_FILENAME, build.get_digests(CACHE_FILENAME)
            return self._run_quantize_stage(cache_path, cache_digests, spec.keep_float)
        if self._repair_entry is None:
            user_cache_path = self._context.resolve_path(spec.cache) if spec.cache else None
            entry = self._run_quantize_stage(user_cache_path, spec.cache, spec.keep_float)
            self._build_quantized_engine(entry)
            return entry
        repair = self._repair_entry.decode_value(RepairResult)
        entry = self._run_quantize_stage(repair.dynamic_ranges, repair.dynamic_ranges, repair.keep_float)
        self._build_quantized_engine(entry)
        pipeline.add_artifacts(self._repair_entry, model=MODEL_FILE, ranking=RANKING_FILE)
        pipeline.result.metrics["seconds_repair"] = self._repair_entry.manifest.seconds
        pipeline.result.notes += repair.changes
        return entry

    def _run_quantize_stage(
        self, source: Path | dict[str, float] | None, source_identity: object, keep_float: list[str]
    ) -> StoreEntry:
        """Quantize with the ranges in `source` (a cache file or a mapping), or else from the histograms.

        `source_identity` stands for `source` in the key.
        """
        calib = self._spec.calib

        def compute_entry(directory: Path) -> QuantizationSummary:
            graph = Graph(load_model(self._model_path))
            # A repair appends exact node names to the user's patterns.
            patterns = self._spec.keep_float
            plan = resolve_precision_plan(graph, patterns).exclude_nodes(graph, keep_float[len(patterns) :])
            ranges = read_cache(source) if isinstance(source, Path) else source
            quantized = quantize_model(graph, plan, self._histograms, calib, ranges)
            quantized.save_artifacts(directory)
            return quantized.summary

        histogram_digests = (
            self._histograms_entry.get_digests(HISTOGRAMS_FILE) if self._histograms_entry else None
        )
        inputs = (self._model_digests, histogram_digests, source_identity)
        key = compute_key("quantize", inputs, calib.algo, calib.percentile, calib.cache_version, keep_float)
        return self._pipeline.run_stage(
            key, compute_entry, cache=CACHE_FILENAME, qdq=QDQ_FILENAME, tensors=DIAGNOSIS_FILENAME
        )

    def _run_rank_stage(self, summary: QuantizationSummary) -> None:
        context, samples, signature = self._context, self._spec.samples, self._pipeline.signature
        logits_output_index, has_padding = None, False
        if (reference_key := self._spec.engine.reference) is not None:
            reference = context.get_entry(reference_key).decode_value(ReferenceResult)
            logits_output_index, has_padding = reference.semantics.logits_output_index, reference.has_padding

        def compute_entry(directory: Path) -> None:
            from orchestrator.repair.sensitivity import rank_layers  # imports Numba, which other trials avoid

            assert samples is not None
            dataset, sample_indices = open_calibration_data(context, samples, signature)
            model = load_model(self._model_path)
            ranking = rank_layers(
                model,
                dataset,
                sample_indices,
                signature,
                logits_output_index,
                summary.ranges,
                summary.plan,
            )
            (directory / RANKING_FILE).write_bytes(msgspec.json.encode(ranking))

        revisions = ["unpadded"] if has_padding else []  # store format 1 ranked by the padding tokens too
        key = compute_key("rank", self._model_digests, samples, logits_output_index, summary, *revisions)
        self._pipeline.run_stage(key, compute_entry, ranking=RANKING_FILE)

    def _build_quantized_engine(self, quantize_entry: StoreEntry) -> None:
        summary = quantize_entry.decode_value(QuantizationSummary)
        histograms = self._histograms if self._repair_entry else {}
        request = EngineBuildRequest(
            self._model_path,
            self._pipeline.optimization_profile,
            summary.plan,
            summary.ranges,
            {name: histogram.per_channel_amax for name, histogram in histograms.items()},
            qdq_path=quantize_entry.directory / QDQ_FILENAME,
            cache_path=quantize_entry.directory / CACHE_FILENAME,
        )
        # Keyed by the build's inputs, so that trials which arrive at the same ranges share one engine.
        builds_from_cache = self._spec.engine.backend_config.builds_from_cache
        ranges = quantize_entry.get_digests(CACHE_FILENAME) if builds_from_cache else summary.ranges
        inputs = (quantize_entry.get_digests(QDQ_FILENAME), ranges, self._spec.repair)
        precisions = (summary.keep_fp32, summary.keep_float)
        self._pipeline.build_engine(
            lambda _: request, identity=(inputs, precisions), group_identity=("int8", precisions)
        )

    def _build_with_native_calibrator(self) -> StoreEntry:
        spec, calib, pipeline = self._spec, self._spec.calib, self._pipeline
        assert spec.samples is not None
        dataset, sample_indices = open_calibration_data(self._context, spec.samples, pipeline.signature)
        batch_size = _choose_native_batch_size(
            len(sample_indices), pipeline.signature.fixed_batch or calib.batch_size
        )
        pipeline.result.params["calib.batch_size"] = batch_size
        loader = BatchLoader(dataset, sample_indices, batch_size, parallel_reads=True)
        graph = Graph(load_model(self._model_path))
        plan = replace(
            resolve_precision_plan(graph, spec.keep_float),
            fp32_nodes=find_fp32_nodes(graph, get_amax_by_tensor(self._histograms)),
        )

        def create_request(directory: Path) -> EngineBuildRequest:
            native = NativeCalibration(
                calib.algo,
                calib.percentile,
                loader.batch_indices,
                lambda batch_indices: loader.load_batch(batch_indices).inputs,
                directory / CACHE_FILENAME,
            )
            return EngineBuildRequest(self._model_path, pipeline.optimization_profile, plan, native=native)

        inputs = (self._model_digests, spec.samples, batch_size, calib.algo, calib.percentile)
        precisions = (plan.fp32_nodes, plan.float_layers)
        return pipeline.build_engine(
            create_request, identity=(inputs, precisions), group_identity=("native", precisions, batch_size)
        )

    def _record_quantization(self, summary: QuantizationSummary) -> None:
        """Add the parameters, metrics and notes that describe the calibration."""
        result, load_result = self._pipeline.result, self._pipeline.load_result
        result.notes += summary.notes
        result.metrics["float_layers"] = len(summary.keep_float)
        if self._statistics_entry is None:
            return
        statistics = self._statistics_entry.decode_value(StatisticsResult)
        result.params["calib.size"] = len(statistics.ids)
        result.metrics["seconds_observe"] = statistics.seconds
        if total_macs := sum(statistics.macs.values()):
            float_macs = sum(statistics.macs[name] for name in summary.keep_float)
            result.metrics["int8_macs_percent"] = 100 * (1 - float_macs / total_macs)
        if overlap_count := len(set(statistics.ids).intersection(load_result.ids if load_result else ())):
            result.notes.append(
                f"{overlap_count} of the {len(statistics.ids)} calibration samples are evaluation samples "
                "too, which may inflate the score."
            )


def _load_entry_histograms(entry: StoreEntry | None) -> dict[str, Histogram]:
    return load_histograms(entry.directory / HISTOGRAMS_FILE) if entry else {}


def _choose_native_batch_size(sample_count: int, requested_batch_size: int | None) -> int:
    """Return a divisor of `sample_count`: the calibrators take one batch size, and would count padding."""
    divisors = [size for size in range(1, _MAX_DEFAULT_NATIVE_BATCH_SIZE + 1) if sample_count % size == 0]
    batch_size = requested_batch_size or divisors[-1]
    if sample_count % batch_size:
        raise DataError(
            f"TensorRT's calibrators take whole batches, here of {batch_size}, but there are {sample_count} "
            f"calibration samples. Set calib.size to a multiple of {batch_size}."
        )
    return batch_size
