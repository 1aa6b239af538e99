"""Helpers that run an Evaluator on arrays."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from orchestrator.data.dataset import MemoryDataset
from orchestrator.data.label_arrays import LabelArrays
from orchestrator.evaluation.evaluator import run_evaluation
from orchestrator.evaluation.ground_truth import EvaluationSet
from orchestrator.evaluation.reference import evaluate_model, write_reference
from orchestrator.tensors import ModelSignature, TensorSpec


def split_samples(outputs):
    """Convert a list of batched outputs to a list of each sample's FP32 outputs."""
    return [[np.asarray(output[i : i + 1], np.float32) for output in outputs] for i in range(len(outputs[0]))]


def evaluate_batches(evaluator, outputs, references):
    pairs = zip(split_samples(outputs), split_samples(references), strict=True)
    return run_evaluation(evaluator, pairs).metrics


def evaluate_sample(evaluator, outputs, reference_outputs, ground_truth):
    pair = evaluator.predict(outputs, ground_truth), evaluator.predict(reference_outputs, ground_truth)
    return run_evaluation(evaluator, [pair], lambda _: ground_truth)


def evaluate_functions(directory, config, inputs, run_float, run_engine, labels=None, *, is_dynamic=True):
    """Return the reference and the result of `run_engine`. Both functions map inputs to outputs by name.

    `labels` are strings or arrays. With `is_dynamic`, axis 1 of every tensor of rank 2 or 3 is dynamic.
    """

    def create_specs(tensors):
        return [
            TensorSpec(name, values.dtype.name, ("batch", *(
                "length" if is_dynamic and axis == 0 and values.ndim < 4 else size
                for axis, size in enumerate(values.shape[1:])
            )))
            for name, values in tensors.items()
        ]  # fmt: skip

    signature = ModelSignature(create_specs(inputs), create_specs(run_float(inputs)), None)
    evaluation_set = EvaluationSet(MemoryDataset("model.eval_data", inputs, signature.inputs))
    if labels is not None and isinstance(labels[0], str):
        evaluation_set = replace(evaluation_set, labels=labels)
    elif labels is not None:
        evaluation_set = replace(evaluation_set, label_arrays=LabelArrays(len(labels), labels.__getitem__))
    directory = Path(tempfile.mkdtemp(dir=directory))
    reference = write_reference(
        directory, config, evaluation_set, signature, lambda: SimpleNamespace(run=run_float)
    )
    engine = SimpleNamespace(run=run_engine)
    return reference, evaluate_model(engine, 4, config, evaluation_set, signature, directory, reference)


def evaluate_arrays(directory, config, outputs, float_outputs, labels=None, mask=None, **options):
    """Like `evaluate_functions`, for models whose one output `y` is looked up in an array."""
    inputs = {"index": np.arange(len(outputs))} | (
        {} if mask is None else {"attention_mask": mask.astype(int)}
    )
    run_float, run_engine = (
        lambda batch, values=values: {"y": np.asarray(values, np.float32)[batch["index"]]}
        for values in (float_outputs, outputs)
    )
    return evaluate_functions(directory, config, inputs, run_float, run_engine, labels, **options)
