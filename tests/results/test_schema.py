import json
from dataclasses import fields

import pytest

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.results.layout import OutputLayout, load_sweep, open_sweep
from orchestrator.results.schema import SweepResults
from orchestrator.storage.hashing import hash_file
from tests.results.factories import finalize_sweep, make_baseline, make_results, make_trial


@pytest.fixture
def results(tmp_path):
    layout = OutputLayout(tmp_path / "outputs")
    results = finalize_sweep(make_results(make_baseline(), make_trial()), layout.sweeps_directory / "night-1")
    layout.set_latest_sweep(results.directory)
    return results


@pytest.mark.parametrize(
    ("precision", "role"), [("int8", "trial"), ("fp16", "baseline"), ("fp32", "baseline")]
)
def test_role_is_derived_from_precision(precision, role):
    assert make_trial(precision=precision).role == role


def test_results_json_contains_neither_directory_nor_role(results):
    text = (results.directory / "results.json").read_text()
    assert list(json.loads(text)) == [field.name for field in fields(SweepResults)]
    assert "directory" not in text
    assert "role" not in text


@pytest.mark.parametrize("suffix", ["", "latest", "sweeps/night-1"])
def test_load_sweep_resolves_artifact_paths_after_output_dir_moves(results, tmp_path, suffix):
    moved_directory = (tmp_path / "outputs").rename(tmp_path / "moved")
    loaded = load_sweep(moved_directory / suffix)
    assert loaded == results
    assert loaded.directory == moved_directory / "sweeps/night-1"
    assert loaded.get_artifact_path(loaded.get_run("001"), "engine").read_text() == "the engine of 001"


def test_open_sweep_rejects_a_sweep_outside_an_output_dir(results, tmp_path):
    moved_directory = results.directory.rename(tmp_path / "copy")
    assert load_sweep(moved_directory) == results
    with pytest.raises(ConfigError, match="not in the sweeps directory"):
        open_sweep(moved_directory)


def test_lookups_raise_for_an_unknown_run_or_artifact(results):
    with pytest.raises(OrchestratorError, match="no run with the id '999'"):
        results.get_run("999")
    with pytest.raises(OrchestratorError, match="no artifact 'cache': expected one of config, engine"):
        results.get_artifact_path(results.trials[0], "cache")


@pytest.mark.parametrize(
    ("status", "within_budget", "budget_status", "verdict"),
    [
        ("ok", True, "within", "ok"),
        ("ok", False, "over", "over budget"),
        ("ok", None, "not_scored", "not scored"),
        ("failed", False, "not_scored", "failed"),
    ],
)
def test_budget_status_is_derived_for_a_run_that_stores_none(
    results, status, within_budget, budget_status, verdict
):
    path = results.directory / "results.json"
    content = json.loads(path.read_text())
    del content["trials"][0]["budget_status"]
    content["trials"][0] |= {"status": status, "within_budget": within_budget}
    path.write_text(json.dumps(content))
    (trial,) = SweepResults.load(results.directory).trials
    assert (trial.budget_status, trial.verdict, trial.within_budget) == (
        budget_status,
        verdict,
        within_budget,
    )


def test_verify_artifacts_rejects_a_modified_engine(results):
    (trial,) = results.trials
    path = results.get_artifact_path(trial, "engine")
    trial.digests = {path.name: hash_file(path)}
    results.verify_artifacts(trial)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(OrchestratorError, match=r"model\.engine"):
        results.verify_artifacts(trial)


def test_load_rejects_a_newer_format(results):
    results.format += 1
    results.save()
    with pytest.raises(OrchestratorError, match="expected format 1, got 2"):
        SweepResults.load(results.directory)
