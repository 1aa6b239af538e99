"""The prepare step: validate a model, and store it in canonical form."""

from pathlib import Path

from orchestrator.graph.files import load_model, save_model
from orchestrator.graph.graph import Graph, iterate_nodes
from orchestrator.graph.layers import LAYER_OPS, find_layers
from orchestrator.graph.signature import read_signature
from orchestrator.importing.converters import ConversionResult
from orchestrator.quantization.prepare import prepare_model
from orchestrator.steps.context import StepContext
from orchestrator.steps.entries import MODEL_FILE, PrepareResult
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import PrepareSpec


def run_prepare_step(context: StepContext, spec: PrepareSpec) -> None:
    def compute_entry(directory: Path) -> PrepareResult:
        if spec.converted is not None:
            conversion = context.get_entry(spec.converted)
            path, notes = conversion.directory / MODEL_FILE, conversion.decode_value(ConversionResult).notes
        else:
            assert spec.file is not None
            path, notes = context.resolve_path(spec.file), []
        model = prepare_model(load_model(path))
        graph = Graph(model)
        find_layers(graph)  # raises if the model has nothing to quantize
        notes += [
            f"The layers inside {node.op_type} node {node.name} stay in float."
            for node in graph.nodes
            if any(inner is not node and inner.op_type in LAYER_OPS for inner in iterate_nodes([node]))
        ]
        result = PrepareResult(read_signature(model), notes)
        save_model(model, directory / MODEL_FILE)
        return result

    context.run_cached_stage(compute_step_key(spec), compute_entry)
