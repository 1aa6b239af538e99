"""Layer-wise reconstruction: weight rounding with error feedback, and bias correction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from orchestrator.data.loader import BatchLoader
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.formats import INT8
from orchestrator.quantization.placement import QdqInsertionPoints, find_qdq_insertion_points
from orchestrator.repair.candidates import CandidateEvaluator
from orchestrator.repair.inference import advance_batches, compile_segment, load_all_batches, split_graph
from orchestrator.repair.linear import LinearLayer, select_linear_layers
from orchestrator.repair.state import RepairContext, RepairState
from orchestrator.tensors import Array, TensorDict

_MAC_BUDGET = 4e11  # for one run over the samples that weights are fitted to
_MIN_PATCHES, _MAX_PATCHES, _PATCHES_PER_FEATURE = 4096, 16384, 32
_MAX_PATCH_ELEMENTS = 1 << 25

_HESSIAN_BLOCK_SIZE = 1024  # features are treated as correlated only within a block, to bound time and memory
_PANEL_SIZE = 64
_DAMPING = 0.01
_SAMPLE_COUNT_DAMPING = 1.0  # times the number of features per patch

_BIAS_SELECTION_SAMPLES = 64
_BIAS_PREFIX_FRACTIONS = (7 / 8, 5 / 8, 0)


class ReconstructionPass:
    """Rounds each layer's weights and corrects its bias. It needs the state's final plan and ranges."""

    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        graph, workload = state.copy_graph(), context.workload
        batch_count = min(workload.count_batches_within(_MAC_BUDGET), workload.max_resident_batches)
        results = reconstruct_layers(
            graph,
            find_qdq_insertion_points(graph, state.plan),
            state.dynamic_ranges,
            context.fit_loader.take_batches(batch_count),
        )
        corrections = {name: correction for name, correction in results.items() if correction is not None}
        model = copy_model(graph.model)  # the copy frees the replaced weights
        return replace(state, model=model, bias_corrections=corrections).record_change(
            "Rounded the weights of {} with error feedback.", len(results), "layer"
        )


@dataclass(frozen=True)
class BiasSelectionPass:
    """Keeps the prefix of the state's bias corrections that gives the least output noise.

    In the sparse last layers, the mean error says little about the few values that decide the output.
    Each correction depends on the earlier ones, so they are reverted from the end.
    """

    evaluator: CandidateEvaluator

    @classmethod
    def from_model(cls, float_model: onnx.ModelProto, context: RepairContext) -> "BiasSelectionPass":
        """Create a pass that compares with `float_model` on the first sensitivity samples."""
        loader = context.sensitivity_loader
        batch_count = min(
            context.workload.count_batches_within(_MAC_BUDGET / 3),
            -(-_BIAS_SELECTION_SAMPLES // loader.batch_size),
        )
        return cls(
            CandidateEvaluator(float_model, loader.take_batches(batch_count), context.logits_output_index)
        )

    def apply(self, state: RepairState, context: RepairContext) -> RepairState:
        corrections = list(state.bias_corrections.items())
        best_state, min_noise = state, self.evaluator.evaluate_state(state).noise
        for count in dict.fromkeys(int(fraction * len(corrections)) for fraction in _BIAS_PREFIX_FRACTIONS):
            graph, reverted = state.copy_graph(), dict(corrections[count:])
            for node in graph.nodes:
                if node.name in reverted:
                    LinearLayer(graph, node).add_to_bias(-reverted[node.name])
            model = graph.replace_nodes(graph.nodes)
            candidate = replace(state, model=model, bias_corrections=dict(corrections[:count]))
            if (noise := self.evaluator.evaluate_state(candidate).noise) < min_noise:
                best_state, min_noise = candidate, noise
        return best_state.record_change(
            "Corrected the bias of {}.", len(best_state.bias_corrections), "layer"
        )


def reconstruct_layers(
    graph: Graph, points: QdqInsertionPoints, dynamic_ranges: Mapping[str, float], loader: BatchLoader
) -> dict[str, Array | None]:
    """Edit each layer of `graph` in place, with all earlier layers already quantized.

    Each batch runs through the model twice, in FP32 and quantized. Return the rounded layers in topological
    order, each with its bias correction, or with None if it cannot have a bias.
    """
    fp32_batches = load_all_batches(loader)
    quantized_batches = list(fp32_batches)
    corrections: dict[str, Array | None] = {}
    for segment in split_graph(graph, {node_name for node_name, _ in points.edges}):
        run_fp32_segment = compile_segment(graph, segment, fp32_batches[0])  # before its weights are rounded
        for layer in select_linear_layers(graph, segment.select_points(points).layers):
            amax = dynamic_ranges[layer.node.input[0]]
            if (correction := _reconstruct_layer(layer, fp32_batches, quantized_batches, amax)) is not None:
                corrections[layer.node.name] = correction if layer.find_bias_input() else None
        advance_batches(run_fp32_segment, fp32_batches)
        run_quantized_segment = compile_segment(graph, segment, quantized_batches[0], points, dynamic_ranges)
        advance_batches(run_quantized_segment, quantized_batches)
    graph.replace_nodes(graph.nodes)
    return corrections


def _reconstruct_layer(
    layer: LinearLayer,
    fp32_batches: Sequence[TensorDict],
    quantized_batches: Sequence[TensorDict],
    amax: float,
) -> Array | None:
    """Round the weights of `layer` and return its mean output error, or None if the inputs are unusable."""
    tensor, weights = layer.node.input[0], layer.get_weights()
    group_count, output_count = len(weights), weights.shape[-1]
    weights = np.ascontiguousarray(weights.reshape(group_count, -1, output_count))
    feature_count = weights.shape[1]
    patch_count = min(
        max(_PATCHES_PER_FEATURE * feature_count, _MIN_PATCHES),
        _MAX_PATCHES,
        _MAX_PATCH_ELEMENTS // (group_count * max(feature_count, output_count)) + 1,
    )
    # After a data-dependent operator, the two versions of a batch can differ in shape and cannot be paired.
    pairs = [
        (fp32[tensor], quantized[tensor])
        for fp32, quantized in zip(fp32_batches, quantized_batches, strict=True)
        if fp32[tensor].shape == quantized[tensor].shape and fp32[tensor].size
    ]
    if not pairs:
        return None
    fp32_inputs, quantized_inputs = zip(*pairs, strict=True)

    with np.errstate(all="ignore"):
        target_mean = layer.sample_patches(fp32_inputs, patch_count).mean(axis=1, keepdims=True) @ weights
        patches, scale = layer.sample_patches(quantized_inputs, patch_count), INT8.compute_scale(amax)
        patches /= scale
        np.rint(patches, out=patches).clip(-INT8.max_level, INT8.max_level, out=patches)
        patches *= scale
        patch_mean = patches.mean(axis=1, keepdims=True)
    if not np.isfinite(patch_mean).all() or not np.isfinite(target_mean).all():
        return None
    # The bias absorbs the mean error (Nagel et al., "Data-Free Quantization", 2019), the weights the rest.
    if layer.find_bias_input():
        patches -= patch_mean
    weights = round_weights(weights, patches)
    layer.set_weights(weights)
    correction = np.asarray(target_mean - patch_mean @ weights).ravel()
    layer.add_to_bias(correction)
    return correction


def round_weights(weights: Array, inputs: Array) -> Array:
    """Return weights on each output channel's INT8 grid that give nearly the same `inputs @ weights`.

    `weights` is [group, feature, output channel] and `inputs` is [group, patch, feature].
    Frantar et al., "GPTQ", 2023, in the form that needs no inverse: LDLQ of Chee et al., "QuIP", 2023.
    """
    magnitudes, feature_count = np.abs(weights), weights.shape[1]
    scales = INT8.compute_scale(magnitudes.max(axis=1, keepdims=True))
    levels = weights / scales
    # Q/DQ insertion derives each channel's scale from its largest weight, so that weight must not change.
    is_fixed = np.arange(feature_count)[:, None] == magnitudes.argmax(axis=1, keepdims=True)
    for indices in np.array_split(np.arange(feature_count), -(-feature_count // _HESSIAN_BLOCK_SIZE)):
        block = slice(indices[0], indices[-1] + 1)
        hessian = _compute_hessian(inputs[..., block])
        levels[:, block] = _round_with_feedback(levels[:, block], hessian, is_fixed[:, block])
    return np.asarray(levels * scales)


def _compute_hessian(inputs: Array) -> Array:
    """Return the Gram matrix of `inputs`, damped more when there are fewer patches per feature."""
    _, patch_count, feature_count = inputs.shape
    hessian = (inputs.swapaxes(1, 2) @ inputs).astype(np.float64)
    diagonal = np.einsum("gii->gi", hessian)  # a writable view
    mean_diagonal = diagonal.mean(axis=1, keepdims=True)
    damping = _DAMPING + _SAMPLE_COUNT_DAMPING * feature_count / patch_count
    diagonal += damping * (diagonal + mean_diagonal) / 2 + (mean_diagonal == 0)
    return np.asarray(hessian)


def _round_with_feedback(levels: Array, hessian: Array, is_fixed: Array) -> Array:
    """Round `levels` one feature at a time, compensating each error in the remaining features."""
    upper = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.einsum("gii->gi", upper)[:, None]).swapaxes(1, 2), np.float32)
    rounded, errors = np.zeros(levels.shape, np.float32), np.zeros(levels.shape, np.float32)
    for start in range(0, levels.shape[1], _PANEL_SIZE):
        panel = slice(start, start + _PANEL_SIZE)
        targets = levels[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for i in range(start, start + targets.shape[1]):
            target = targets[:, i - start] + (feedback[:, i : i + 1, start:i] @ errors[:, start:i])[:, 0]
            target = np.where(is_fixed[:, i], levels[:, i], target)
            rounded[:, i] = np.rint(target).clip(-INT8.max_level, INT8.max_level)
            errors[:, i] = levels[:, i] - rounded[:, i]
    return rounded
