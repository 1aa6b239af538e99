"""Calibrating, quantizing and running test models in process."""

import numpy as np

from orchestrator.config.schema import CalibrationConfig
from orchestrator.data.loader import BatchLoader
from orchestrator.graph.graph import Graph, copy_model
from orchestrator.quantization.amax import compute_dynamic_ranges
from orchestrator.quantization.collectors import HistogramCollector
from orchestrator.quantization.placement import find_qdq_insertion_points
from orchestrator.quantization.plan import resolve_precision_plan
from orchestrator.quantization.prepare import prepare_model
from orchestrator.quantization.qdq import compute_quant_params, insert_qdq
from orchestrator.quantization.statistics import collect_histograms
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.graph.cases import CASES, generate_inputs


def split_samples(inputs):
    """Split a batch into a list of batches of one."""
    sample_count = len(next(iter(inputs.values())))
    return [{name: values[i : i + 1] for name, values in inputs.items()} for i in range(sample_count)]


def prepare_case(case):
    """Return the Graph of a prepared copy of `CASES[case]`."""
    return Graph(prepare_model(copy_model(CASES[case])))


def calibrate_minmax(model):
    """Return a prepared copy of `model`, a batch of inputs, and the minmax ranges over that batch."""
    model = prepare_model(copy_model(model))
    inputs, graph = generate_inputs(model), Graph(model)
    runner = OnnxRuntimeRunner.from_model(model, graph.list_activations())
    ((_, histograms),) = collect_histograms(runner, BatchLoader(split_samples(inputs), range(32)), [32])
    return model, inputs, compute_dynamic_ranges(graph, histograms, CalibrationConfig())


def find_points(graph, keep_float=()):
    return find_qdq_insertion_points(graph, resolve_precision_plan(graph, keep_float))


def create_qdq_model(model, ranges, keep_float=()):
    graph = Graph(copy_model(model))
    return insert_qdq(graph, compute_quant_params(graph, find_points(graph, keep_float), ranges))


def run_model(model, inputs):
    """Return the output "y"."""
    return OnnxRuntimeRunner.from_model(model).run(inputs)["y"]


def compute_histogram(values):
    collector = HistogramCollector()
    collector.add_values(np.asarray(values, np.float32))
    return collector.to_histogram()
