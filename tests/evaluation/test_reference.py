"""write_reference and evaluate_model in process, with Python functions as the models."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from orchestrator.data.dataset import MemoryDataset
from orchestrator.errors import ConfigError, DataError, ModelError
from orchestrator.evaluation.classification import OutputSemantics
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.ground_truth import EvaluationSet
from orchestrator.evaluation.outputs import OutputSplit
from orchestrator.evaluation.reference import (
    ReferenceResult,
    evaluate_model,
    is_reference_outdated,
    write_reference,
)
from orchestrator.tensors import ModelSignature, TensorSpec

INPUTS = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
SIGNATURE = ModelSignature(
    [TensorSpec("x", "float32", ("n", 4))], [TensorSpec("y", "float32", ("n", 4))], None
)
EVALUATION_SET = EvaluationSet(
    MemoryDataset("model.eval_data", INPUTS, SIGNATURE.inputs), labels=list(map(str, INPUTS.argmax(axis=1)))
)


class LabelAccuracy:
    def __init__(self):
        self.matches = []

    def update(self, outputs, reference, label):
        self.matches.append(outputs["y"].argmax() == int(label))

    def compute(self):
        return 100 * np.mean(self.matches)


def make_runner(factor=1):
    return SimpleNamespace(run=lambda inputs: {"y": factor * inputs["x"]})


def evaluate_runner(directory, config, runner):
    reference = write_reference(directory, config, EVALUATION_SET, SIGNATURE, make_runner)
    return evaluate_model(runner, 4, config, EVALUATION_SET, SIGNATURE, directory, reference)


@pytest.mark.parametrize(
    ("config", "metric", "expected_drop", "expected_files"),
    [
        (EvaluationConfig(), "top1", 100, {"outputs.bin", "truths.bin"}),
        (EvaluationConfig("embedding"), "cosine", 200, {"outputs.bin", "truths.bin", "example.bin"}),
        (
            EvaluationConfig(metric_factory=LabelAccuracy),
            "custom",
            100,
            {"outputs.bin", "truths.bin"},
        ),
    ],
    ids=["classification", "embedding", "custom"],
)
def test_negated_outputs_lose_the_whole_primary_metric(
    tmp_path, config, metric, expected_drop, expected_files
):
    metrics = evaluate_runner(tmp_path, config, make_runner(-1)).metrics
    assert (metrics[f"{metric}_float"], metrics["agreement"], metrics["eval_samples"]) == (100, 0, 10)
    assert metrics["drop"] == pytest.approx(expected_drop)
    assert metrics["drop_low"] <= metrics["drop"] <= metrics["drop_high"]
    assert metrics["agreement_low"] == 0 < metrics["agreement_high"]
    assert {path.name for path in tmp_path.glob("*.bin")} == expected_files


@pytest.mark.parametrize("task", ["auto", "outputs", "embedding"])
def test_metrics_without_runner_equal_those_of_float_model(tmp_path, task):
    stored, recomputed = (
        evaluate_runner(tmp_path, EvaluationConfig(task), runner) for runner in (None, make_runner())
    )
    assert stored.metrics == recomputed.metrics
    assert stored.metrics["agreement"] == 100


def test_saved_predictions_have_hits_and_classes_for_every_task(tmp_path):
    evaluate_runner(tmp_path, EvaluationConfig("embedding"), None).save_predictions(
        tmp_path / "predictions.npz"
    )
    with np.load(tmp_path / "predictions.npz") as arrays:
        assert {name: len(values) for name, values in arrays.items()} == {
            "hits": 0,
            "classes": 0,
            "cosine": 10,
            "drops": 10,
        }


@pytest.mark.parametrize("task", ["auto", "embedding"])
def test_unknown_output_name_raises(tmp_path, task):
    with pytest.raises(ModelError, match=r"model\.outputs: expected one of \['y'\], got 'z'"):
        evaluate_runner(tmp_path, EvaluationConfig(task, ["z"]), None)


def test_metric_without_required_methods_raises(tmp_path):
    with pytest.raises(ConfigError, match=r"model\.metric needs update"):
        evaluate_runner(tmp_path, EvaluationConfig(metric_factory=object), None)


def test_annotation_error_is_raised_before_model_is_loaded(tmp_path):
    config = EvaluationConfig("segmentation")
    with pytest.raises(DataError, match="not images"):
        write_reference(tmp_path, config, EVALUATION_SET, SIGNATURE, pytest.fail, annotations=tmp_path)


def test_reference_result_keeps_its_serialized_field_names():
    stored = (
        b'{"task":{"class_output":0,"labels":[1],"threshold":0.5,"seams":[{"output":1,"axis":2,"position":4}]},'
        b'"notes":[],"metrics":{}}'
    )
    reference = ReferenceResult(OutputSemantics(0, [1], 0.5, [OutputSplit(1, 2, 4)]), [])
    assert msgspec.json.encode(reference).startswith(stored[:-1])
    assert msgspec.json.decode(stored, type=ReferenceResult) == reference


@pytest.mark.parametrize(("task", "expected"), [("auto", False), ("outputs", True)])
def test_format_1_reference_is_outdated_unless_it_is_a_plain_classifiers(tmp_path, task, expected):
    reference = write_reference(tmp_path, EvaluationConfig(task), EVALUATION_SET, SIGNATURE, make_runner)
    assert not is_reference_outdated(tmp_path, reference)
    assert is_reference_outdated(tmp_path, msgspec.structs.replace(reference, revision=1)) == expected
