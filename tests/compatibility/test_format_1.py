"""Every command on an output_dir of format 1. record.py says how it was made."""

import json
import shutil
from importlib import metadata

import pytest
from mlflow import MlflowClient

from tests.compatibility.record import FIRST_SWEEP, REGRESSED_SWEEP, SETTINGS
from tests.harness import create_runner
from tests.models import save_model_and_data

# Store keys hold these versions, so the probe must report the recorded ones whatever is installed.
REPORT_RECORDED_VERSIONS = """
import sys
if sys.orig_argv[-1] == "probe":
    import onnx, onnxruntime, PIL
    onnx.__version__, onnxruntime.__version__, PIL.__version__ = {onnx!r}, {onnxruntime!r}, {pillow!r}
"""


def read_sweeps(output_dir):
    return [json.loads(path.read_text()) for path in sorted(output_dir.glob("sweeps/*/results.json"))]


def get_runs(results):
    return results["baselines"] + results["trials"]


def select_recorded_fields(value, recorded):
    """Return `value` without the fields that later versions have added, at any depth."""
    if isinstance(recorded, dict):
        return {name: select_recorded_fields(value[name], recorded[name]) for name in recorded}
    if isinstance(recorded, list):
        return [select_recorded_fields(*pair) for pair in zip(value, recorded, strict=True)]
    return value


def use_recorded_versions(cli, results):
    (directory := cli.directory / "versions").mkdir()
    (directory / "sitecustomize.py").write_text(REPORT_RECORDED_VERSIONS.format(**results["versions"]))
    cli.env["PYTHONPATH"] += f":{directory}"


def assert_logged_with_artifacts(tracking_uri, output_dir, results):
    client = MlflowClient(tracking_uri)
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    logged_runs = client.search_runs(experiment_ids, f"tags.sweep = '{results['id']}'")
    assert len(logged_runs) == len(get_runs(results)) + 1
    logged_by_id = {logged.data.tags["id"]: logged for logged in logged_runs}
    for run in get_runs(results):
        logged = logged_by_id[run["id"]]
        assert logged.data.metrics == pytest.approx(run["metrics"], rel=1e-6)  # logged with 7 digits
        paths = [output_dir / "sweeps" / results["id"] / path for path in run["artifacts"].values()]
        artifacts = {(file.path, file.file_size) for file in client.list_artifacts(logged.info.run_id)}
        assert {(path.name, path.stat().st_size) for path in paths} <= artifacts


def test_repeated_sweep_recomputes_nothing(cli, released_output):
    recorded = read_sweeps(released_output)[0]
    use_recorded_versions(cli, recorded)
    # The keys of onnxruntime's engines also hold the CPU model, which cannot be the same everywhere.
    arguments = [argument.replace("simulate,onnxruntime", "simulate") for argument in FIRST_SWEEP]
    runs = get_runs(cli.run_command(*arguments).results)
    recorded_runs = [run for run in get_runs(recorded) if run["params"]["backend"] == "simulate"]
    assert [run["computed"] for run in runs] == [[]] * 4
    for field in ("metrics", "notes", "identity", "command", "repaired", "precision"):
        expected = json.dumps([run[field] for run in recorded_runs])
        expected = expected.replace("/srv/int8", str(cli.directory))
        assert [run[field] for run in runs] == json.loads(expected)


def test_new_trial_reads_the_stored_samples_statistics_and_reference(cli, released_output):
    use_recorded_versions(cli, read_sweeps(released_output)[0])
    stored_entries = set(released_output.glob("store/*/*"))
    (trial,) = cli.run_command(*SETTINGS, "backend=simulate", "calib.algo=mse", "repair=never").trials
    new_kinds = {path.parent.name for path in set(released_output.glob("store/*/*")) - stored_entries}
    assert new_kinds == {"quantize", "build", "evaluate", "trial"}
    assert trial["metrics"]["top1_float"] == 100
    assert trial["metrics"]["top1"] > 95


def test_stored_gates_catch_a_regression_until_it_is_accepted(cli, released_output):
    first, regressed = read_sweeps(released_output)
    changes = cli.run_command(*REGRESSED_SWEEP, expected_status=3).results["changes"]
    expected = [("top1", trial["metrics"]["top1"], first["id"], True) for trial in first["trials"][:2]]
    assert [(c["metric"], c["before"], c["since"], c["regression"]) for c in changes] == expected

    assert cli.run_command("accept", f"outputs/sweeps/{regressed['id']}").output.count("Accepted:") == 2
    changes = cli.run_command(*REGRESSED_SWEEP, "gates.accuracy_points=5").results["changes"]
    assert [change["since"] for change in changes] == [regressed["id"]] * 3  # and the baseline


def test_log_keeps_the_stored_runs_and_every_field_of_results(cli, released_output):
    for recorded in read_sweeps(released_output):
        cli.run_command("log", f"outputs/sweeps/{recorded['id']}")
        assert_logged_with_artifacts(f"sqlite:///{released_output}/mlflow.db", released_output, recorded)
        rewritten = json.loads((released_output / "sweeps" / recorded["id"] / "results.json").read_text())
        recorded["mlflow"]["tracking_uri"] = f"sqlite:///{released_output}/mlflow.db"
        assert select_recorded_fields(rewritten, recorded) == recorded


def test_log_copies_a_stored_sweep_to_another_database(cli, released_output):
    recorded, tracking_uri = read_sweeps(released_output)[0], f"sqlite:///{cli.directory}/other.db"
    cli.run_command("log", f"outputs/sweeps/{recorded['id']}", "--tracking-uri", tracking_uri)
    assert_logged_with_artifacts(tracking_uri, released_output, recorded)


def test_prune_empties_the_store_and_keeps_results_gates_and_mlflow(cli, released_output):
    first, latest = sweeps = read_sweeps(released_output)
    gates = (released_output / "gates.json").read_bytes()
    shutil.copytree(released_output / "sweeps", cli.directory / "backup/sweeps")

    output = cli.run_command("prune", "--days", 0, "--sweep-days", 0).output

    assert "the runs' files of 1 sweep" in output
    assert not list(released_output.glob("store/*/*"))
    assert not (released_output / "sweeps" / first["id"] / "trials").exists()
    assert (released_output / "sweeps" / latest["id"] / "trials").exists()
    assert read_sweeps(released_output) == sweeps
    assert (released_output / "gates.json").read_bytes() == gates
    for results in sweeps:
        tracking_uri = f"sqlite:///{released_output}/mlflow.db"
        assert_logged_with_artifacts(tracking_uri, cli.directory / "backup", results)


@pytest.mark.parametrize(("layout", "suffix"), [("yolov8", ""), ("rcnn", " rcnn 2")])
def test_reference_key_changes_only_for_layout_whose_decoding_changed(tmp_path, layout, suffix):
    overrides = [*save_model_and_data(tmp_path), f"model.detection.layout={layout}"]
    with create_runner(tmp_path / "outputs", *overrides) as runner:
        (reference,) = (spec for spec in runner.planner.specs.values() if spec.kind == "reference")
    assert reference.evaluation.libraries == f"pycocotools {metadata.version('pycocotools')}{suffix}"
