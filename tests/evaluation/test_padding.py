import numpy as np
import pytest

from orchestrator.data.images import ResizeTransform
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.metrics import find_agreement_metric
from orchestrator.evaluation.padding import PaddingMasker, find_token_mask
from orchestrator.tensors import ModelSignature, TensorSpec
from tests.evaluation.samples import evaluate_arrays

MASK = np.arange(12) < np.arange(3, 11)[:, None]
LOGITS = np.random.default_rng(0).normal(size=(8, 12, 5))


@pytest.mark.parametrize("is_dynamic", [True, False])
@pytest.mark.parametrize("mask", [MASK, MASK[:, ::-1]], ids=["right", "left"])
@pytest.mark.parametrize(
    "task", ["auto", "outputs", "embedding", "token_classification", "ctc", "regression"]
)
def test_values_at_padding_change_no_metric(tmp_path, task, mask, is_dynamic):
    noisy_logits = np.where(mask[..., None], LOGITS, np.where(LOGITS > 1, np.nan, -9 * LOGITS))
    labels = LOGITS + 0.01 if task == "regression" else None
    noisy, exact = (
        evaluate_arrays(
            tmp_path, EvaluationConfig(task), outputs, LOGITS, labels, mask, is_dynamic=is_dynamic
        )[1]
        for outputs in (noisy_logits, LOGITS)
    )
    assert noisy.metrics == exact.metrics
    assert (noisy.metrics[find_agreement_metric(noisy.metrics)], noisy.metrics["sqnr_db"]) == (100, 150)


def test_agreement_has_another_name_only_if_padding_was_removed(tmp_path):
    names = [
        find_agreement_metric(
            evaluate_arrays(tmp_path, EvaluationConfig(), LOGITS, LOGITS, mask=mask)[1].metrics
        )
        for mask in (MASK, np.ones_like(MASK), None)
    ]
    assert names == ["unpadded_agreement", "agreement", "agreement"]


@pytest.mark.parametrize(
    ("sequence", "name", "declared_shape", "shape", "expected_count"),
    [
        (8, "pooled", (8,), (8,), 8),
        (8, "start_logits", (8,), (8,), 2),
        (8, "hidden", (8, 8), (8, 8), 2 * 8),
        (8, "attentions", (3, 8, 8), (3, 8, 8), 3 * 2 * 2),
        ("length", "pooled", (8,), (8,), 8),
        ("length", "channels_first", (8, "length"), (8, 8), 8 * 2),
        ("length", "downsampled", ("frames", 5), (4, 5), 5),
    ],
)
def test_token_mask_applies_only_to_sequence_axes(sequence, name, declared_shape, shape, expected_count):
    inputs, outputs = (
        [TensorSpec("mask", "int64", ("n", sequence))],
        [TensorSpec(name, "float32", ("n", *declared_shape))],
    )
    sample = GroundTruth(token_mask=np.arange(8)[None] < 2)
    masked = PaddingMasker(ModelSignature(inputs, outputs, None)).mask_tensors(
        {name: np.ones((1, *shape))}, sample
    )
    assert np.isfinite(masked[name]).sum() == expected_count


@pytest.mark.parametrize(
    ("shape", "expected_fraction"), [((1, 3, 64, 64), 0.5), ((1, 16, 16), 0.5), ((1, 84, 21), 1)]
)
def test_letterbox_border_is_masked_in_maps_of_the_image(shape, expected_fraction):
    masker = PaddingMasker(ModelSignature([TensorSpec("x", "float32", (1, 3, 32, 32))], [], 1))
    sample = GroundTruth(transform=ResizeTransform(0, 8, 32, 16, 32, 32, 64, 32))
    assert np.isfinite(masker.mask_tensors({"y": np.ones(shape)}, sample)["y"]).mean() == expected_fraction


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"attention_mask": [[1, 1, 0]]}, [1, 1, 0]),
        ({"key_padding_mask": [[False, False, True]]}, [1, 1, 0]),
        ({"audio": [[0.5, 0.5, 0]], "length": [2]}, [1, 1, 0]),
        ({"feature_mask": [[1, 0, 1]]}, None),
        ({"x": [[1, 1, 0]]}, None),
    ],
)
def test_token_mask_comes_from_a_mask_or_a_length_input(inputs, expected):
    mask = find_token_mask({name: np.array(values) for name, values in inputs.items()})
    assert (None if mask is None else mask[0].tolist()) == expected
