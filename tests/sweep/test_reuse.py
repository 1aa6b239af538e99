"""Which results a sweep computes, and which it takes from the store."""

import os
import shutil
import tempfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from orchestrator.errors import ConfigError
from tests.harness import FAST_OVERRIDES, FaultInjector, create_runner, run_to_completion
from tests.models import make_classifier, make_images

BASE_OVERRIDES = [
    *FAST_OVERRIDES,
    "model.path=net.onnx",
    "model.calib_data=calib",
    "model.eval_data=eval.npy",
    "preprocess=unit",
    "model.preprocess.size=8",
]
GRID_OVERRIDES = ["calib.algo=minmax,entropy2", "calib.size=8,16"]
SINGLE_SIZE = "calib.size=16"


def enter_directory(directory, cli, monkeypatch):
    """Change to `directory`, and give the steps that this process starts the environment of `cli`."""
    monkeypatch.chdir(directory)
    monkeypatch.setattr(tempfile, "tempdir", cli.env["TMPDIR"])
    for name in ("PYTHONPATH", "TMPDIR", "FAULT_INJECTION_DIRECTORY", "INJECTED_FAULTS"):
        monkeypatch.setenv(name, cli.env[name])


def count_started_steps(injector):
    return Counter(label.split()[0] for label in injector.read_events("started"))


@pytest.fixture(scope="module")
def first_sweep(shared_cli):
    directory = shared_cli.directory / "case"
    (directory / "calib").mkdir(parents=True)
    onnx.save(make_classifier(), directory / "net.onnx")
    np.save(directory / "eval.npy", make_images(16))
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 128, (16, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(directory / f"calib/{index}.bmp")
    injector = FaultInjector(shared_cli.directory, shared_cli.env)
    with pytest.MonkeyPatch.context() as monkeypatch:
        enter_directory(directory, shared_cli, monkeypatch)
        with create_runner(directory / "outputs", *BASE_OVERRIDES, *GRID_OVERRIDES) as runner:
            runs = run_to_completion(runner)
    return SimpleNamespace(
        directory=directory,
        injector=injector,
        plan=runner.plan,
        runs=runs,
        step_counts=count_started_steps(injector),
        begun_entries=injector.read_events("began"),
    )


@pytest.fixture
def rerun_sweep(first_sweep, shared_cli, tmp_path, monkeypatch):
    """A function that sweeps in a copy of the first sweep's directory, and returns (runs, step counts)."""
    shutil.copytree(first_sweep.directory, tmp_path, dirs_exist_ok=True)
    enter_directory(tmp_path, shared_cli, monkeypatch)

    def run_sweep(*overrides, after_planning=lambda: None):
        first_sweep.injector.clear_events()
        with create_runner(tmp_path / "outputs", *BASE_OVERRIDES, *overrides) as runner:
            after_planning()
            return run_to_completion(runner), count_started_steps(first_sweep.injector)

    return run_sweep


def test_shared_steps_run_once(first_sweep):
    single_steps = dict.fromkeys(["probe", "prepare", "load", "reference", "observe", "baseline"], 1)
    assert first_sweep.step_counts == single_steps | {"index": 2, "trial": 4}
    assert len(first_sweep.begun_entries) == len(set(first_sweep.begun_entries))
    assert [(run.status, run.reused) for run in first_sweep.runs.values()] == [("ok", False)] * 5


def test_plan_predicts_started_processes_when_store_is_empty(first_sweep):
    plan = first_sweep.plan
    assert plan.process_counts | {"probe": 1} == first_sweep.step_counts
    assert [run.id for run in plan.runs] == ["f01", "001", "002", "003", "004"]
    assert {item.state for item in [*plan.runs, *plan.shared_steps]} == {"pending"}
    assert (plan.backends, plan.uses_auto_backend, plan.exit_status) == (["simulate"], False, 0)


@pytest.mark.usefixtures("rerun_sweep")
def test_plan_reports_each_state_when_store_is_partly_filled(tmp_path):
    shutil.rmtree(tmp_path / "outputs/store/observe")
    overrides = [*BASE_OVERRIDES, "calib.size=4,16", "model.path=net.onnx,missing.onnx"]
    with create_runner(tmp_path / "outputs", *overrides) as runner:
        plan = runner.plan
    assert {run.name: run.state for run in plan.runs} == {
        "net fp32": "stored",
        "net minmax size=4": "pending",
        "net minmax size=16": "stored",
        "missing minmax size=4": "invalid",
        "missing minmax size=16": "invalid",
    }
    assert {step.description: step.state for step in plan.shared_steps if step.state != "stored"} == {
        "observe net seed=0: 4 samples": "pending",
        "observe net seed=0: 16 samples": "unused",
    }
    assert (plan.process_counts, plan.exit_status) == ({"observe": 1, "trial": 1}, 1)
    assert not runner.sweep_directory.exists()


def test_rerun_starts_only_the_probe_when_files_have_moved(first_sweep, rerun_sweep, tmp_path):
    (tmp_path / "net.onnx").touch()
    runs, step_counts = rerun_sweep(*GRID_OVERRIDES)
    assert step_counts == {"probe": 1}
    assert all(run.reused for run in runs.values())
    expected_metrics = {name: run.metrics for name, run in first_sweep.runs.items()}
    assert {name: run.metrics for name, run in runs.items()} == expected_metrics


def test_changed_budget_updates_within_budget_and_recomputes_nothing(rerun_sweep):
    runs, step_counts = rerun_sweep(SINGLE_SIZE, "min_agreement=choice(0,100)", "max_drop=7", "timeout=500")
    assert step_counts == {"probe": 1}
    for run in runs.values():
        # No number of samples confirms an agreement of 100.
        assert run.within_budget == (run.role == "baseline" or run.params["min_agreement"] == 0)


def change_weight(directory):
    model = onnx.load(directory / "net.onnx")
    model.graph.initializer[0].raw_data = np.float32(50).tobytes() + model.graph.initializer[0].raw_data[4:]
    onnx.save(model, directory / "net.onnx")


def change_image(directory):
    Image.new("RGB", (8, 8), "white").save(directory / "calib/3.bmp")


@pytest.mark.parametrize(
    ("change_files", "overrides"),
    [(change_weight, []), (change_image, []), (lambda _: None, ["model.preprocess.mean=0.9"])],
    ids=["weight", "image", "mean"],
)
def test_trial_is_recomputed_when_input_changes_at_same_path(rerun_sweep, tmp_path, change_files, overrides):
    def pop_cache_text(runs):
        (cache_path,) = (tmp_path / "outputs/sweeps").glob(f"*/{runs['net minmax'].artifacts['cache']}")
        text = cache_path.read_text()
        shutil.rmtree(tmp_path / "outputs/sweeps")
        return text

    shutil.rmtree(tmp_path / "outputs/sweeps")
    original_cache = pop_cache_text(rerun_sweep(SINGLE_SIZE)[0])
    original_stats = {path: path.stat() for path in (tmp_path / "net.onnx", tmp_path / "calib/3.bmp")}
    change_files(tmp_path)
    for path, stat in original_stats.items():  # only the content may differ
        assert path.stat().st_size == stat.st_size
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    runs, step_counts = rerun_sweep(SINGLE_SIZE, *overrides)
    assert step_counts["observe"] == step_counts["trial"] == 1
    assert step_counts["prepare"] == (change_files is change_weight)
    assert not runs["net minmax"].reused
    assert pop_cache_text(runs) != original_cache


def test_nothing_is_stored_under_old_key_when_file_changes_after_planning(rerun_sweep, tmp_path):
    shutil.rmtree(tmp_path / "outputs")
    runs, _ = rerun_sweep(SINGLE_SIZE, after_planning=lambda: change_weight(tmp_path))
    assert "net.onnx changed while" in runs["net minmax"].error
    assert not (tmp_path / "outputs/store/prepare").exists()


def test_corrupt_entries_are_recomputed(first_sweep, rerun_sweep, tmp_path):
    original_run = first_sweep.runs["net minmax size=16"]
    cache_name = original_run.artifacts["cache"].rsplit("/", 1)[1]
    for cache_path in (tmp_path / "outputs/store").glob(f"*/*/{cache_name}"):
        cache_path.write_bytes(bytes(cache_path.stat().st_size))
    for manifest_path in (tmp_path / "outputs/store").glob("prepare/*/entry.json"):
        manifest_path.write_text("")
    runs, step_counts = rerun_sweep(SINGLE_SIZE)
    assert step_counts == {"probe": 1, "prepare": 1, "trial": 1}
    assert runs["net minmax"].computed == ["quantize", "trial"]
    assert runs["net minmax"].metrics["sqnr_db"] == original_run.metrics["sqnr_db"]


def test_invalid_model_file_fails_only_its_own_trials(rerun_sweep, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes((tmp_path / "net.onnx").read_bytes()[:1000])
    invalid_model = make_classifier()
    invalid_model.graph.node[0].input[1] = "absent"  # detected by the prepare step, not by planning
    onnx.save(invalid_model, tmp_path / "invalid.onnx")
    runs, _ = rerun_sweep(SINGLE_SIZE, "model.path=truncated.onnx,missing.onnx,invalid.onnx,net.onnx")
    assert runs["net minmax"].status == "ok"
    assert "truncated.onnx" in runs["truncated minmax"].error
    assert "missing.onnx" in runs["missing minmax"].error
    assert "absent" in runs["invalid minmax"].error
    with pytest.raises(ConfigError, match=r"missing\.onnx"):
        rerun_sweep("model.path=missing.onnx")


def test_error_names_file_when_its_name_is_not_utf8(rerun_sweep, tmp_path):
    (tmp_path / "calib/3.bmp").rename(tmp_path / "calib" / os.fsdecode(b"caf\xe9.bmp"))
    with pytest.raises(ConfigError, match=r"model.calib_data: the name caf\\xe9.bmp is not UTF-8"):
        rerun_sweep(SINGLE_SIZE)


def test_oversized_calibration_size_fails_only_its_trial_in_shared_process(rerun_sweep):
    runs, step_counts = rerun_sweep("calib.size=4,99")
    assert step_counts["observe"] == 1
    assert runs["net minmax size=4"].status == "ok"
    assert "only 16 samples" in runs["net minmax size=99"].error


def test_engine_is_rebuilt_when_corrupted_with_its_size_and_time_kept(rerun_sweep, tmp_path):
    shutil.rmtree(tmp_path / "outputs/sweeps")
    engine_name = rerun_sweep(SINGLE_SIZE)[0]["net minmax"].artifacts["engine"]
    (engine_path,) = (tmp_path / "outputs/sweeps").glob(f"*/{engine_name}")
    engine = engine_path.read_bytes()
    for path in (tmp_path / "outputs/store").glob(f"*/*/{engine_path.name}"):
        if path.read_bytes() == engine:
            stat = path.stat()
            path.write_bytes(bytes(stat.st_size))
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "build" in rerun_sweep(SINGLE_SIZE)[0]["net minmax"].computed
    assert [path.read_bytes() for path in (tmp_path / "outputs/sweeps").glob(f"*/{engine_name}")] == [
        engine
    ] * 2
