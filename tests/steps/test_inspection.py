"""The inspect step in real sweeps."""

import onnx
import pytest

from orchestrator.sweep.inputs import InputHasher, ModelSummary
from tests.graph.sequence_models import make_lstm, make_noisy_model, sample_normal
from tests.harness import FAST_OVERRIDES, create_runner, run_to_completion
from tests.models import save_model_and_data


def save_sequences(directory, model, length=36):
    calib_data, eval_data = (sample_normal(16, length, 8, seed=seed) for seed in (1, 2))
    return [*save_model_and_data(directory, model, calib_data, eval_data), *FAST_OVERRIDES]


def run_sweep(directory, overrides):
    with create_runner(directory / "outputs", *overrides) as runner:
        return list(run_to_completion(runner).values())


def run_sweep_without_inspection(directory, overrides, monkeypatch):
    """Fill the store as a version without the inspect step did."""
    with monkeypatch.context() as patch:
        patch.setattr(InputHasher, "get_model_summary", lambda *_: ModelSummary(is_plain=True))
        runs = run_sweep(directory, overrides)
    assert [run.status for run in runs] == ["ok", "ok"]
    return runs


def test_time_major_model_fails_even_if_its_runs_are_stored(tmp_path, monkeypatch):
    overrides = [*save_sequences(tmp_path, make_lstm(["seq", "batch", 8])), "batch_size=1"]
    run_sweep_without_inspection(tmp_path, overrides, monkeypatch)
    for run in run_sweep(tmp_path, overrides):
        assert (run.status, run.failed_stage) == ("failed", "inspect")
        assert "input 'x' [seq, batch, 8]" in run.error
        assert "probably axis 1" in run.error


def test_time_major_model_with_a_static_batch_names_the_axis_rather_than_the_data(tmp_path):
    runs = run_sweep(tmp_path, save_sequences(tmp_path, make_lstm(["seq", 1, 8])))
    assert ["probably axis 1" in run.error for run in runs] == [True, True]


def test_int8_macs_percent_of_a_stored_trial_counts_the_lstm(tmp_path, monkeypatch):
    overrides = save_sequences(tmp_path, make_lstm(["batch", "seq", 8], batch_first=True))
    run_sweep_without_inspection(tmp_path, overrides, monkeypatch)
    _, trial = run_sweep(tmp_path, overrides)
    assert trial.computed == []
    assert trial.metrics["int8_macs_percent"] == pytest.approx(100 * 16 * 5 / (16 * 5 + 64 * 8 + 64 * 16))
    assert any("LSTM 'lstm' (95%)" in note for note in trial.notes)


def test_random_model_is_scored_with_equal_noise_and_keeps_its_operator(tmp_path):
    _, trial = run_sweep(tmp_path, save_sequences(tmp_path, make_noisy_model(), length=32))
    assert trial.metrics["sqnr_db"] > 30
    assert any("RandomNormalLike 'sampler'" in note and "same fixed noise" in note for note in trial.notes)
    (qdq_path,) = tmp_path.glob("outputs/sweeps/*/trials/*/qdq.onnx")
    assert "RandomNormalLike" in [node.op_type for node in onnx.load(qdq_path).graph.node]


def test_plain_network_is_planned_without_an_inspect_step(tmp_path):
    with create_runner(tmp_path / "outputs", *save_model_and_data(tmp_path), *FAST_OVERRIDES) as runner:
        assert "inspect" not in runner.plan.process_counts
