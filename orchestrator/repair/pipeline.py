"""The repair search: build candidates from passes, lowest latency first, until one meets the error budget."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from orchestrator.config.schema import CalibrationConfig
from orchestrator.data.dataset import Dataset
from orchestrator.data.loader import BatchLoader
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.graph.graph import Graph
from orchestrator.graph.layers import find_layers, get_input_channel_axes, get_output_channel_axes
from orchestrator.quantization.amax import compute_dynamic_ranges
from orchestrator.quantization.histogram import Histogram
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.plan import PrecisionPlan, resolve_precision_plan
from orchestrator.repair.budget import ErrorBudget, QuantizationError
from orchestrator.repair.candidates import CandidateEvaluator
from orchestrator.repair.equalization import (
    FoldedEqualizationPass,
    SmoothingNode,
    SmoothingPass,
    find_channel_axes,
)
from orchestrator.repair.fallback import (
    FallbackPlan,
    FloatFallbackPass,
    measure_options,
    select_fallback_plan,
)
from orchestrator.repair.inference import create_loader, measure_workload
from orchestrator.repair.ranges import RangeSelectionPass
from orchestrator.repair.reconstruction import BiasSelectionPass, ReconstructionPass
from orchestrator.repair.sensitivity import LayerSensitivity, rank_layers
from orchestrator.repair.state import (
    ActivationStatistics,
    RepairContext,
    RepairPass,
    RepairState,
    apply_passes,
    collect_tensor_histograms,
)
from orchestrator.tensors import ModelSignature

logger = logging.getLogger(__name__)

_MIN_INT8_MAC_PERCENT = 90.0
_MIN_SAMPLES, _MAX_SAMPLES = 128, 512
_MAC_BUDGET = 2e12  # for one run over those samples
_ROUNDS_PER_PHASE = 2
_NOISE_SAFETY_FACTOR = 0.8  # a plan aims this far below the noise that would just meet the limit
_MIN_PROGRESS_FACTOR = 0.9  # a plan must predict at most this fraction of the previous plan's noise
_UNCHANGED_NOTE = "The model is unchanged: no repair pass improved on minmax ranges."


@dataclass(frozen=True)
class RepairedModel:
    model: onnx.ModelProto  # in float, without Q/DQ
    histograms: dict[str, Histogram]
    dynamic_ranges: dict[str, float]  # of every float activation of `model`
    plan: PrecisionPlan
    changes: list[str]
    ranking: list[LayerSensitivity]  # of the original model with minmax ranges


def repair_model(
    model: onnx.ModelProto,
    dataset: Dataset,
    sample_indices: Sequence[int],
    signature: ModelSignature,
    logits_output_index: int | None,
    keep_float: Sequence[str],
    budget: ErrorBudget,
    evaluation_config: EvaluationConfig | None = None,
    load_label: Callable[[int], GroundTruth] = lambda _: GroundTruth(),
) -> RepairedModel:
    """Return the best candidate by `budget.compute_sort_key`, which is `model` itself if no pass helps.

    Args:
        model: A prepared float model. It is not modified.
        dataset: The calibration data.
        sample_indices: The samples to use, already shuffled.
        signature: The inputs and outputs of `model`.
        logits_output_index: The output with one score for each class, if `model` is a classifier.
        keep_float: The patterns of model.keep_float.
        budget: The loss at which to stop.
        evaluation_config: For a task or a model.metric whose own measure is then the loss.
        load_label: Returns the label of a calibration sample. Only model.metric reads it.
    """
    graph, loader = Graph(model), create_loader(dataset, sample_indices, signature)
    plan = resolve_precision_plan(graph, keep_float)
    context, validation_loader, minmax_ranges = create_context(graph, plan, loader, logits_output_index)
    evaluator = CandidateEvaluator(
        model, validation_loader, logits_output_index, evaluation_config, load_label
    )
    if budget.fallback is not None and not evaluator.has_custom_metric:
        budget = budget.fallback
    original = RepairState(model, plan, minmax_ranges)
    best_state, best_error = original, evaluator.evaluate_state(original)
    _log_candidate("minmax", best_error, budget)
    for state, error in _generate_candidates(original, best_error, context, evaluator, budget):
        _log_candidate(" ".join(state.changes), error, budget)
        if budget.compute_sort_key(error) < budget.compute_sort_key(best_error):
            best_state, best_error = state, error
        if budget.estimate_loss(best_error) <= budget.target_loss:
            break

    is_unchanged, repaired = best_state is original, best_state.copy_graph()
    layers = find_layers(repaired)
    (histograms,) = collect_tensor_histograms(
        repaired.model,
        repaired.list_activations(),
        loader if is_unchanged else context.fit_loader,
        get_output_channel_axes(layers) | get_input_channel_axes(layers),
    )
    ranges = (
        compute_dynamic_ranges(repaired, histograms, CalibrationConfig("minmax")) | best_state.dynamic_ranges
    )
    changes = [*([_UNCHANGED_NOTE] if is_unchanged else best_state.changes), *evaluator.notes]
    ranking = rank_layers(model, dataset, sample_indices, signature, logits_output_index, minmax_ranges, plan)
    return RepairedModel(repaired.model, histograms, ranges, best_state.plan, changes, ranking)


def create_context(
    graph: Graph, plan: PrecisionPlan, loader: BatchLoader, logits_output_index: int | None
) -> tuple[RepairContext, BatchLoader, dict[str, float]]:
    """Split the samples of `loader`, and collect the statistics of the tensors that `plan` quantizes.

    Return the context, the held-out samples that candidates are compared on, and the minmax ranges.
    """
    workload = measure_workload(graph, loader.load_example())
    max_count = max(_MIN_SAMPLES, loader.batch_size * workload.count_batches_within(_MAC_BUDGET))
    indices = loader.sample_indices[: min(_MAX_SAMPLES, max_count)]
    fit_count = -(-len(indices) // 2)
    validation_start = fit_count + len(indices) // 8

    tensors, channel_axes = (
        find_qdq_insertion_points(graph, plan).tensors,
        find_channel_axes(graph, workload.shapes),
    )
    half_histograms, fit_histograms, histograms = collect_tensor_histograms(
        graph.model, tensors, loader, channel_axes, [-(-fit_count // 2), fit_count]
    )
    context = RepairContext(
        workload,
        {
            name: ActivationStatistics(fit_histograms[name], half_histograms[name].per_channel_amax)
            for name in tensors
        },
        fit_loader=replace(loader, sample_indices=indices[:fit_count]),
        # Reversed, so that fitted samples are used only after the dedicated eighth runs out.
        sensitivity_loader=replace(loader, sample_indices=indices[:validation_start][::-1]),
        logits_output_index=logits_output_index,
    )
    validation_loader = replace(loader, sample_indices=indices[validation_start:] or indices)
    return context, validation_loader, {name: histograms[name].amax for name in tensors}


def _generate_candidates(
    original: RepairState,
    original_error: QuantizationError,
    context: RepairContext,
    evaluator: CandidateEvaluator,
    budget: ErrorBudget,
) -> Iterator[tuple[RepairState, QuantizationError]]:
    """Yield candidates in order of increasing latency, until the caller stops or no plan can help."""
    equalized = FoldedEqualizationPass().apply(original, context)  # shared by all candidates
    bias_selection = BiasSelectionPass.from_model(equalized.model, context)

    def build_candidate(
        plan: FallbackPlan, smoothing_nodes: Sequence[SmoothingNode], mse_ranges: Mapping[str, float]
    ) -> RepairState:
        float_fallback = FloatFallbackPass(plan.float_nodes)
        passes: list[RepairPass] = [
            SmoothingPass(
                [node for node in smoothing_nodes if plan.smoothed_layers.intersection(node.layer_names)]
            ),
            float_fallback,
            RangeSelectionPass(mse_ranges),
            ReconstructionPass(),
            bias_selection,
        ]
        return float_fallback.record_changes(apply_passes(passes, equalized, context), context.workload)

    candidate = build_candidate(FallbackPlan(), [], {})
    yield candidate, (error := evaluator.evaluate_state(candidate))

    report = measure_options(equalized, context)
    noise_factor = report.noise_factor_without_mse  # that of the first candidate, on the report's scale
    quantized_layers = [layer.node.name for layer in original.plan.select_layers(Graph(original.model))]
    spare_percent = max(0.0, context.workload.compute_mac_percent(quantized_layers) - _MIN_INT8_MAC_PERCENT)
    # The first phase keeps the minimum INT8 fraction. The second drops it, but only to reach `max_loss`.
    for max_float_percent, loss_limit in ((spare_percent, budget.target_loss), (100.0, budget.max_loss)):
        for _ in range(_ROUNDS_PER_PHASE):
            # Each round starts from the previous round's measured error, which corrects the prediction.
            required_factor = (
                _NOISE_SAFETY_FACTOR * noise_factor * budget.find_noise_factor(error, loss_limit)
            )
            plan = select_fallback_plan(report.options, required_factor, max_float_percent)
            if (
                budget.estimate_loss(error) <= loss_limit
                or plan.noise_factor > _MIN_PROGRESS_FACTOR * noise_factor
            ):
                break
            noise_factor = plan.noise_factor
            candidate = build_candidate(plan, report.smoothing_nodes, report.mse_ranges)
            yield candidate, (error := evaluator.evaluate_state(candidate))
        if not (budget.is_significantly_exceeded(error) and budget.is_significantly_exceeded(original_error)):
            return


def _log_candidate(description: str, error: QuantizationError, budget: ErrorBudget) -> None:
    logger.info(
        "SQNR %.1f dB, expected loss %.2f%% (target %g%%): %s",
        error.sqnr_db,
        budget.estimate_loss(error),
        budget.target_loss,
        description,
    )
