"""The `prune` command."""

import os
import shutil
import time
from contextlib import nullcontext

import pytest

from orchestrator.cli.main import run_command
from orchestrator.errors import OrchestratorError
from orchestrator.results.layout import UNLOGGED_MARKER, OutputLayout
from orchestrator.storage.hashing import compute_digest, hash_file
from orchestrator.storage.locks import is_locked
from orchestrator.storage.store import MANIFEST_FILE, StoreKey
from orchestrator.sweep.pruning import prune_output_directory
from tests.results.factories import finalize_sweep, make_results, make_trial

AGES_IN_DAYS = {"new": 0, "week": 7, "month": 30}


def create_key(kind, name):
    return StoreKey(kind, compute_digest(name))


@pytest.fixture
def layout(tmp_path):
    """An output_dir whose store has a 1 MB entry for each of AGES_IN_DAYS."""
    layout = OutputLayout(tmp_path)
    layout.sweeps_directory.mkdir()
    for name, days in AGES_IN_DAYS.items():
        entry = layout.store.get_or_create_entry(
            create_key("build", name), lambda directory: (directory / "engine").write_bytes(bytes(10**6))
        )
        os.utime(entry.directory / MANIFEST_FILE, (time.time() - days * 86400,) * 2)
    return layout


def run_prune(output_dir, *options):
    return run_command(["prune", str(output_dir), *options])


def list_remaining_entries(layout):
    return [name for name in AGES_IN_DAYS if layout.store.find_entry(create_key("build", name))]


@pytest.mark.parametrize(
    ("limits", "expected_entries"),
    [
        (["--days", "10"], ["new", "week"]),
        (["--max-gb", "0.0015"], ["new"]),
        (["--days", "10", "--max-gb", "1"], ["new", "week"]),
        (["--max-gb", "0"], []),
    ],
)
def test_prune_removes_least_recently_used_entries_as_dry_run_predicts(
    layout, capsys, limits, expected_entries
):
    run_prune(layout.root, *limits, "--dry-run")
    dry_run_output = capsys.readouterr().out
    assert list_remaining_entries(layout) == list(AGES_IN_DAYS)
    run_prune(layout.root, *limits)
    assert list_remaining_entries(layout) == expected_entries
    assert capsys.readouterr().out == dry_run_output.replace("Would remove", "Removed")
    assert f"frees {3 - len(expected_entries)}.0 MB" in dry_run_output


def test_prune_keeps_old_entry_when_recently_used(layout):
    layout.store.mark_used(create_key("build", "month"))
    run_prune(layout.root, "--days", "1")
    assert list_remaining_entries(layout) == ["new", "month"]


def test_prune_counts_file_once_when_entries_share_it(layout, capsys):
    shared_entry = layout.store.find_entry(create_key("build", "month"))
    layout.store.get_or_create_entry(create_key("trial", "a"), shared_entry.link_into)
    run_prune(layout.root, "--max-gb", "0.0035")
    assert list_remaining_entries(layout) == list(AGES_IN_DAYS)
    run_prune(layout.root, "--days", "1")
    assert "(3.0 MB to 2.0 MB), which frees 1.0 MB." in capsys.readouterr().out


def test_prune_does_not_count_file_as_freed_when_a_sweep_links_to_it(layout, capsys):
    (sweep_directory := layout.sweeps_directory / "night-1").mkdir()
    layout.store.find_entry(create_key("build", "month")).link_into(sweep_directory)
    run_prune(layout.root, "--max-gb", "0")
    assert "frees 2.0 MB.\nAnother 1.0 MB stays" in capsys.readouterr().out
    assert (sweep_directory / "engine").stat().st_size == 10**6


def test_prune_keeps_run_files_of_latest_and_unlogged_sweeps(layout, capsys):
    for sweep_id in ("night-1", "night-2"):
        finalize_sweep(make_results(make_trial(), sweep_id=sweep_id), layout.sweeps_directory / sweep_id)
    (layout.sweeps_directory / "night-1" / UNLOGGED_MARKER).touch()
    layout.set_latest_sweep(layout.sweeps_directory / "night-2")
    run_prune(layout.root, "--sweep-days", "0")
    assert capsys.readouterr().out.startswith(
        "Keeping sweep night-1: it is not logged to MLflow yet.\nRemoved 0"
    )
    assert len(list(layout.sweeps_directory.rglob("model.engine"))) == 2


def test_prune_removes_nothing_while_a_sweep_is_running(layout):
    with layout.store.lock_store(), pytest.raises(OrchestratorError, match="a sweep is using"):
        run_prune(layout.root, "--max-gb", "0")
    assert list_remaining_entries(layout) == list(AGES_IN_DAYS)


@pytest.mark.parametrize("limits", [[], ["--days", "-1"], ["--max-gb", "nan"], ["--max-gb", "5GB"]])
def test_prune_removes_nothing_when_limit_is_invalid(layout, limits):
    with pytest.raises(SystemExit, match="2"):
        run_prune(layout.root, *limits)
    assert list_remaining_entries(layout) == list(AGES_IN_DAYS)


def test_prune_removes_nothing_when_directory_is_not_an_output_dir(tmp_path):
    (unrelated_directory := tmp_path / "store" / "photos" / "2024").mkdir(parents=True)
    with pytest.raises(OrchestratorError, match="is not the output_dir"):
        run_prune(tmp_path, "--max-gb", "0")
    assert unrelated_directory.exists()


def prune_with_checker(layout, check_sweep=lambda _: None, **limits):
    limits = {"max_age_days": None, "max_gigabytes": None, "max_sweep_age_days": None} | limits
    return prune_output_directory(
        layout.root, dry_run=False, open_sweep_checker=lambda _, on_notice: nullcontext(check_sweep), **limits
    )


def create_old_sweep(layout):
    return finalize_sweep(make_results(make_trial()), layout.sweeps_directory / "night-1").directory


def test_prune_removes_only_files_that_a_manifest_or_results_name(layout):
    sweep_directory = create_old_sweep(layout)
    entry_directory = layout.store.find_entry(create_key("build", "month")).directory
    shutil.copytree(entry_directory, layout.store.root / "backup" / entry_directory.name)
    shutil.copytree(sweep_directory, layout.sweeps_directory / "best")
    user_files = [
        layout.store.root / "customers/2024/orders.csv",
        layout.store.root / "index/2024/orders.csv",
        layout.store.root / "index" / ("0" * 32) / MANIFEST_FILE,
        layout.store.root / "work/poetry.lock",
        layout.store.root / "work/poetry/poem.txt",
        layout.sweeps_directory / "optuna/results.json",
        layout.sweeps_directory / "optuna/trials/1/checkpoint.pt",
        entry_directory / "notes.txt",
        sweep_directory / "trials/notes.txt",
    ]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    summary = prune_with_checker(layout, max_gigabytes=0, max_sweep_age_days=0)
    assert [path for path in user_files if not path.exists()] == []
    assert (summary.removed_entry_count, summary.pruned_sweep_count) == (3, 1)
    assert layout.store.root / "customers" in summary.foreign_paths
    assert [path.parent.parent.name for path in layout.store.root.rglob("engine")] == ["backup"]
    assert [path.parents[2].name for path in layout.sweeps_directory.rglob("model.engine")] == ["best"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_prune_keeps_sweep_whose_artifact_differs_from_its_digest(layout, is_edited):
    results = finalize_sweep(make_results(trial := make_trial()), layout.sweeps_directory / "night-1")
    path = results.get_artifact_path(trial, "engine")
    trial.digests = {"removed.onnx": "0" * 32, path.name: hash_file(path)}
    results.save()
    if is_edited:
        path.write_bytes(path.read_bytes()[::-1])
    summary = prune_with_checker(layout, max_sweep_age_days=0)
    assert path.exists() == is_edited
    reason = f"{trial.artifacts['engine']} has changed since the sweep wrote it."
    assert summary.skipped_sweeps == ({results.directory: reason} if is_edited else {})


def test_prune_holds_no_lock_while_it_asks_mlflow(layout):
    sweep_directory, lock_states = create_old_sweep(layout), []
    prune_with_checker(
        layout, lambda _: lock_states.append(is_locked(layout.store.lock_path)), max_sweep_age_days=0
    )
    assert lock_states == [False]
    assert not (sweep_directory / "trials").exists()


def test_prune_removes_timing_caches_with_their_engines_and_keeps_other_entries(layout):
    file_names = {"tactics": "timing.cache", "template": "qdq.onnx", "build": "model.engine"}
    file_names |= {"trial": "model.engine", "quantize": "qdq.onnx", "baseline": "engine.onnx"}
    for kind, name in file_names.items():
        layout.store.get_or_create_entry(create_key(kind, "a"), lambda path, name=name: (path / name).touch())
    prune_with_checker(layout, remove_timing_caches=True)
    assert [kind for kind in file_names if layout.store.find_entry(create_key(kind, "a"))] == [
        "quantize",
        "baseline",
    ]
