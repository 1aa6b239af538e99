"""The inspect step: what only running a model can show. It rejects a model whose batch axis is not first."""

from contextlib import suppress
from pathlib import Path

import onnx

from orchestrator.backends.shapes import generate_random_inputs
from orchestrator.data.dataset import Dataset
from orchestrator.data.loader import BatchLoader
from orchestrator.errors import DataError, ModelError
from orchestrator.graph.files import load_model
from orchestrator.graph.graph import Graph
from orchestrator.graph.noise import FIXABLE_RANDOM_OPS, RANDOM_MODEL_KEY, find_random_nodes
from orchestrator.runners.batch_axis import check_batch_axis
from orchestrator.runners.profiling import find_float_operators, measure_float_operators
from orchestrator.steps.context import StepContext
from orchestrator.steps.data import open_dataset_spec
from orchestrator.steps.entries import MODEL_FILE, InspectionResult, load_signature
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import InspectionSpec
from orchestrator.tensors import ModelSignature


def run_inspection_step(context: StepContext, spec: InspectionSpec) -> None:
    def compute_entry(directory: Path) -> InspectionResult:
        model = load_model(context.get_entry(spec.prepared).directory / MODEL_FILE)
        signature = load_signature(context, spec.prepared)
        try:
            dataset = open_dataset_spec(context, spec.data, signature) if spec.data else None
            return inspect_model(model, signature, dataset)
        except DataError:
            check_batch_axis(model)  # a wrong batch axis is a common reason for data that does not fit
            raise

    context.run_cached_stage(compute_step_key(spec), compute_entry)


def inspect_model(
    model: onnx.ModelProto, signature: ModelSignature, dataset: Dataset | None
) -> InspectionResult:
    """Check the batch axis of the prepared `model`, and list its float and random operators."""
    check_batch_axis(model, dataset)
    float_operators: dict[str, float | None] = {
        _describe_node(node): None for node in find_float_operators(Graph(model))
    }
    if float_operators:
        with suppress(ModelError):  # it has custom operators, or dynamic shapes and no data
            batch_size = signature.fixed_batch or 1
            if dataset is None:
                inputs = generate_random_inputs(signature, batch_size, {})
            else:
                inputs = BatchLoader(dataset, [0], batch_size).load_example()
            measured = measure_float_operators(model, inputs)
            float_operators = {}
            for node, mac_percent in measured:
                description = _describe_node(node)
                float_operators[description] = (float_operators.get(description) or 0) + mac_percent
    random_nodes = find_random_nodes(model)
    is_marked = any(entry.key == RANDOM_MODEL_KEY for entry in model.metadata_props)
    return InspectionResult(
        float_operators,
        random_operators=list(map(_describe_node, random_nodes)),
        has_fixed_noise=is_marked and all(node.op_type in FIXABLE_RANDOM_OPS for node in random_nodes),
    )


def _describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} '{node.name or next(filter(None, node.output))}'"
