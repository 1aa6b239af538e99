import numpy as np
import pytest

from orchestrator.errors import ConfigError, DataError
from orchestrator.evaluation.ctc import CtcEvaluator, read_vocabulary
from orchestrator.evaluation.evaluator import GroundTruth
from orchestrator.evaluation.factory import EvaluationConfig
from orchestrator.evaluation.metrics import compute_drop
from tests.evaluation.samples import evaluate_arrays, evaluate_sample

pytest.importorskip("jiwer")

VOCABULARY = ["<pad>", "|", "A", "B"]


def to_scores(paths, alphabet="-|AB"):
    return np.eye(len(alphabet))[[[alphabet.index(symbol) for symbol in path] for path in paths]]


def evaluate_paths(directory, paths, float_paths, labels=None, vocabulary=VOCABULARY, **settings):
    config = EvaluationConfig("ctc", class_names=vocabulary, **settings)
    return evaluate_arrays(directory, config, to_scores(paths), to_scores(float_paths), labels)[1].metrics


def test_error_rates_are_pooled_over_samples_and_a_higher_rate_is_a_positive_drop(tmp_path):
    metrics = evaluate_paths(tmp_path, ["AAB|B--", "A------"], ["A-AB|B-", "-B-----"], ["aab b", "B"])
    assert [metrics[name] for name in ("cer", "cer_float", "wer", "drop")] == pytest.approx(
        [100 / 3, 0, 200 / 3, 100 / 3]
    )
    assert metrics["drop"] == pytest.approx(compute_drop("cer", metrics["cer_float"], metrics["cer"]))
    assert metrics["drop_low"] < metrics["drop"] < metrics["drop_high"]


def test_shifted_alignment_agrees_without_a_vocabulary(tmp_path):
    metrics = evaluate_paths(tmp_path, ["--A--BB"] * 3, ["A-B----"] * 3, vocabulary=None)
    assert metrics["character_agreement_low"] < metrics["character_agreement"] == 100
    assert metrics["sqnr_db"] < 5


def test_labels_may_be_padded_arrays_of_classes(tmp_path):
    metrics = evaluate_paths(tmp_path, ["A----"], ["A--B-"], np.array([[2, 3, -100]]), vocabulary=None)
    assert (metrics["cer"], metrics["cer_float"]) == (50, 0)


@pytest.mark.parametrize(
    ("vocabulary", "alphabet"),
    [
        (["A", "B", " "], "-AB|"),
        (["A", "B", " "], "AB|-"),
        (["A", "B"], "-AB|"),
        (["\u2581", "A", "B", "<blk>"], "|AB-"),
        (["|", "A", "B", "[PAD]"], "|AB-<>"),
    ],
    ids=["blank_first", "nemo", "paddleocr", "sentencepiece", "added_tokens"],
)
@pytest.mark.parametrize(
    "axes", [(0, 1, 2), (1, 0, 2), (0, 2, 1)], ids=["batch_major", "time_major", "classes_first"]
)
def test_common_vocabularies_and_layouts_decode(vocabulary, alphabet, axes):
    outputs = {"y": to_scores(["--A-A|BB--"], alphabet).transpose(axes)}
    result = evaluate_sample(
        CtcEvaluator(outputs, vocabulary, None), outputs, outputs, GroundTruth(label="AA B")
    )
    assert result.metrics["cer"] == 0


def test_length_output_ends_the_frames():
    outputs = {"y": to_scores(["A--BA"]), "encoded_lengths": np.array([3])}
    assert CtcEvaluator(outputs, VOCABULARY, None).predict(outputs, GroundTruth())[0].tolist() == [2]


@pytest.mark.parametrize("content", ["a\n \n;\n", "a\r\n \r\n;", "a 0\n  1\n; 2\n"])
def test_vocabulary_file_keeps_a_space_token(tmp_path, content):
    (tmp_path / "tokens.txt").write_bytes(content.encode())
    assert read_vocabulary(tmp_path / "tokens.txt") == ["a", " ", ";"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocabulary": None}, "needs the vocabulary"),
        ({"vocabulary": list("abcdefghij")}, "has 10 tokens, but the model has 4"),
        ({"vocabulary": ["<pad>", "|", "X", "Y"]}, "character error rate is 100"),
        ({"blank_index": 4}, "blank_index=4, but the model has 4"),
    ],
)
def test_settings_that_do_not_fit_the_model_raise(tmp_path, settings, message):
    with pytest.raises((DataError, ConfigError), match=message):
        evaluate_paths(tmp_path, ["A--B-"] * 20, ["A--B-"] * 20, ["AB"] * 20, **settings)
