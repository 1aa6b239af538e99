"""Search strategies, and how the runner drives them and reports to a callback."""

import json
import tempfile
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.config.schema import CalibrationConfig, GatesConfig, ModelConfig
from orchestrator.results.schema import SweepResults, TrackingInfo
from orchestrator.results.selection import finalize_results
from orchestrator.sweep.callbacks import CallbackList, SweepCallback
from orchestrator.sweep.plan import PlannedRun
from orchestrator.sweep.resolution import ResolvedTrialConfig
from orchestrator.sweep.search import RepairStrategy, TrialProposal
from tests.harness import FAST_OVERRIDES, create_runner, run_to_completion
from tests.models import make_images, save_model_and_data
from tests.results.factories import make_counted_trial, make_failed_trial

MODEL = ModelConfig("net.onnx", calib_data="calib.npz", name="net")


def make_planned_trial(size, model=MODEL, **settings):
    config = ResolvedTrialConfig(model, calib=CalibrationConfig(size=size), backend="simulate", **settings)
    return PlannedRun(str(size), f"net size={size}", "trial", config, "int8", "")


def make_completed_runs(budget_results):
    """`budget_results` maps each calibration size to `within_budget`, or to None for a failed trial."""
    return {
        str(size): make_failed_trial(str(size))
        if within_budget is None
        else make_counted_trial(str(size), 1000, 0 if within_budget else 100, params={"calib.size": size})
        for size, within_budget in budget_results.items()
    }


@pytest.mark.parametrize(
    ("repair", "budget_results", "expected_source_ids"),
    [
        pytest.param("auto", {8: False, 16: False}, ["16"], id="all over budget"),
        pytest.param("auto", {8: False, 16: None}, ["8"], id="largest failed"),
        pytest.param("auto", {8: True, 16: False}, [], id="one within budget"),
        pytest.param("auto", {8: False}, [], id="group incomplete"),
        pytest.param("always", {8: True, 16: True}, ["16"], id="always"),
        pytest.param("always", {8: None, 16: None}, [], id="none scored"),
        pytest.param("never", {8: True, 16: False}, [], id="never"),
    ],
)
def test_repair_strategy_proposes_largest_scored_trial_when_repair_is_needed(
    repair, budget_results, expected_source_ids
):
    strategy = RepairStrategy([make_planned_trial(size, repair=repair) for size in (8, 16)], {})
    completed_runs = make_completed_runs(budget_results)
    proposals = strategy.propose_trials(completed_runs)
    assert [proposal.source_run_id for proposal in proposals] == expected_source_ids
    assert all(proposal.repaired for proposal in proposals)
    assert strategy.propose_trials(completed_runs) == proposals


@pytest.mark.parametrize(
    ("sample_count", "lost_count", "gained_count", "is_repaired"),
    [
        pytest.param(32, 2, 3, False, id="measured within budget"),
        pytest.param(32, 2, 0, False, id="too few samples to confirm any engine"),
        pytest.param(32, 16, 0, True, id="over budget on few samples"),
        pytest.param(768, 16, 4, True, id="measured over budget"),
    ],
)
def test_repair_follows_an_inconclusive_trial_only_if_it_could_change_the_verdict(
    sample_count, lost_count, gained_count, is_repaired
):
    run = make_counted_trial("8", sample_count, lost_count, gained_count)
    proposals = RepairStrategy([make_planned_trial(8)], {}).propose_trials({"8": run})
    assert [proposal.repaired for proposal in proposals] == [True] * is_repaired


def test_best_trial_is_ranked_instead_of_repaired_when_repair_is_never():
    strategy = RepairStrategy([make_planned_trial(size, repair="never") for size in (8, 16)], {})
    runs = {"8": make_counted_trial("8", 1000, 100), "16": make_counted_trial("16", 1000, 200)}
    (proposal,) = strategy.propose_trials(runs)
    assert (proposal.source_run_id, proposal.ranking_only, proposal.repaired) == ("8", True, False)


def test_repair_strategy_treats_each_batch_size_as_a_separate_group():
    strategy = RepairStrategy([make_planned_trial(8, batch_size=1), make_planned_trial(16, batch_size=2)], {})
    (proposal,) = strategy.propose_trials(make_completed_runs({8: False, 16: True}))
    assert proposal.config.batch_size == 1


@pytest.mark.parametrize(
    ("model", "custom_operators"), [(replace(MODEL, calib_data=None), {}), (MODEL, {MODEL.path: ["Plugin"]})]
)
def test_repair_strategy_proposes_nothing_when_repair_cannot_run(model, custom_operators):
    strategy = RepairStrategy([make_planned_trial(8, model)], custom_operators)
    assert strategy.propose_trials(make_completed_runs({8: False})) == []


class DoublingStrategy:
    """Proposes twice the calibration size of each completed trial, up to 32."""

    def __init__(self, config):
        self._config = config

    def propose_trials(self, completed_runs):
        sizes = {
            run.id: 2 * run.params["calib.size"] for run in completed_runs.values() if run.role == "trial"
        }
        return [
            TrialProposal(run_id, replace(self._config, calib=replace(self._config.calib, size=size)))
            for run_id, size in sizes.items()
            if size <= 32
        ]


class RecordingCallback(SweepCallback):
    def __init__(self):
        self.runs, self.progress, self.finished_labels, self.saved_run_counts = [], [], [], []

    def on_step_status(self, label, status):
        if status.done:
            self.finished_labels.append(label)

    def on_run_complete(self, run, completed_count, total_count):
        self.runs.append(run)
        self.progress.append((completed_count, total_count))

    def on_results_saved(self, results):
        saved_results = json.loads((results.directory / "results.json").read_text())
        self.saved_run_counts.append(
            (len(saved_results["trials"] + saved_results["baselines"]), len(self.runs))
        )


@pytest.fixture
def overrides(cli, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", cli.env["TMPDIR"])
    for name in ("PYTHONPATH", "TMPDIR"):
        monkeypatch.setenv(name, cli.env[name])
    return [*save_model_and_data(cli.directory), *FAST_OVERRIDES]


def test_runner_plans_proposals_until_none_is_new_and_rerun_reuses_them(cli, overrides):
    first, rerun = RecordingCallback(), RecordingCallback()
    for callback in (first, rerun):
        with create_runner(cli.output_dir, *overrides, "calib.size=8") as runner:
            runner.strategy = DoublingStrategy(runner.plan.trials[0].config)
            run_to_completion(runner, CallbackList([SweepCallback(), callback]))
        sizes = [(run.id, run.params.get("calib.size")) for run in callback.runs]
        assert sizes == [("f01", None), ("001", 8), ("002", 16), ("003", 32)]
        assert callback.progress == [(1, 2), (2, 2), (3, 3), (4, 4)]
        assert callback.saved_run_counts
        assert all(saved_count == run_count for saved_count, run_count in callback.saved_run_counts)
    assert "prepare net" in first.finished_labels
    assert rerun.finished_labels == []
    assert all(run.reused for run in rerun.runs)


def test_repaired_trial_is_independent_of_source_trials_algorithm(cli, overrides):
    with create_runner(cli.output_dir, *overrides, "calib.algo=minmax,mse") as runner:
        first, second = (
            runner.planner.add_trial(trial.config, repaired=True) for trial in runner.plan.trials
        )
    assert first.name == second.name == "net repaired"
    assert (first.store_key, first.identity, first.config) == (
        second.store_key,
        second.identity,
        second.config,
    )
    assert first.identity not in {trial.identity for trial in runner.plan.trials}


def test_layers_are_ranked_without_a_new_trial_when_nothing_is_within_budget(cli, overrides):
    np.savez(cli.directory / "net-calib.npz", x=make_images(16) / 1000)  # every range is far too small
    with create_runner(cli.output_dir, *overrides, "min_agreement=95") as runner:
        results = SweepResults.create(runner.sweep_directory, "", TrackingInfo("", ""))
        runner.run(results, SweepCallback())
    finalize_results(results, GatesConfig(), None)
    (trial,) = results.trials
    assert (trial.budget_status, results.exit_status) == ("over", 3)
    ranking = json.loads(results.get_artifact_path(trial, "ranking").read_text())
    assert f"model.keep_float=[{ranking[0]['name']}" in results.recommendations[0].next_step
    results.verify_artifacts(trial)
    assert [summary.setting for summary in results.data] == ["model.calib_data", "model.eval_data"]
