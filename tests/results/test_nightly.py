"""Repeated gated sweeps from one sweep file, through the command line."""

import json
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest

from orchestrator.cli.main import run_command
from orchestrator.errors import ConfigError
from tests.harness import LENIENT_OVERRIDES, search_mlflow_runs
from tests.models import make_classifier, make_images, save_model_and_data

SWEEP_FILE = """
model: {path: net.onnx, calib_data: net-calib.npz, eval_data: net-eval.npz}
calib:
  algo: [minmax, percentile]
backend: onnxruntime
max_drop: 100
latency: {fresh: true, seconds: 0.02}
gates: {latency_percent: 1000000}  # load on the test machine must not cause a regression
"""


def test_regression_fails_every_sweep_until_accepted(cli, capsys):
    directory, output_directory = cli.directory, str(cli.output_dir)
    x = make_images(64, 2)
    labels = (
        onnxruntime.InferenceSession(make_classifier().SerializeToString()).run(None, {"x": x})[0].argmax(1)
    )
    save_model_and_data(directory, eval_data={"x": x, "labels": labels})
    (directory / "conf" / "sweep").mkdir(parents=True)
    (directory / "conf" / "sweep" / "mine.yaml").write_text(SWEEP_FILE)

    def run_sweep(*arguments, expected_status=0):
        return cli.run_command(
            "--config-dir", "conf", "+sweep=mine", *arguments, expected_status=expected_status
        )

    plan = run_sweep("--dry-run").output
    assert "to run  net percentile" in plan
    assert "to run  observe net" in plan
    assert not (cli.output_dir / "latest").exists()

    result = run_sweep()
    first = result.results
    assert first["gated"]
    assert not any(trial["reused"] for trial in first["trials"])
    assert "\x1b" not in result.output
    assert f"{first['id']}/report.html" in result.output
    assert "to run  observe" not in run_sweep("--dry-run").output

    second = run_sweep().results
    for before, after in zip(first["trials"], second["trials"], strict=True):
        assert after["reused"]
        assert set(after["computed"]) == {"time", "trial"}
        assert after["metrics"]["top1"] == before["metrics"]["top1"]

    labels[:8] = (labels[:8] + 1) % 4
    np.savez(directory / "net-eval.npz", x=x, labels=labels)
    defaults = [f"{key}={second['trials'][0]['params'][key]}" for key in ("batch_size", "calib.size")]
    for overrides in (defaults, []):
        result = run_sweep(*overrides, expected_status=3)
        assert f"since sweep {first['id']}" in result.output
        assert "orchestrator accept outputs/sweeps/" in result.output
        assert ElementTree.parse(result.sweep_directory / "junit.xml").getroot().get("failures") == "3"
        assert "Regression: net minmax" in (result.sweep_directory / "summary.md").read_text()

    with pytest.raises(ConfigError, match="nett is not one of net"):
        run_command(["accept", output_directory, "--model", "nett"])
    assert "reference for 2 trials" in cli.run_command("accept").output

    # The gates' baselines survive pruning of the store, and so do the latest sweep's files.
    assert run_command(["prune", output_directory, "--max-gb", "0"]) == 0
    assert "to 0 bytes" in capsys.readouterr().out
    accepted = json.loads((result.sweep_directory / "results.json").read_text())
    assert all(
        (result.sweep_directory / trial["artifacts"]["engine"]).exists() for trial in accepted["trials"]
    )
    last = run_sweep().results
    assert not last["trials"][0]["reused"]
    assert {change["since"] for change in last["changes"] if change["metric"] == "top1"} == {accepted["id"]}


def test_slower_model_fails_the_latency_gate_and_is_not_recommended(cli):
    """Both models are untrained, so accuracy is not gated. The second has over 1,000 times the work."""

    def run_sweep(width, expected_status):
        overrides = save_model_and_data(
            cli.directory, make_classifier(width=width), make_images(8), make_images(8)
        )
        overrides += [
            "backend=onnxruntime",
            *LENIENT_OVERRIDES,
            "gates.enabled=true",
            "gates.accuracy_points=100",
        ]
        return cli.run_command(*overrides, expected_status=expected_status)

    first = run_sweep(8, 0).results
    result = run_sweep(512, 3)
    regressions = [change for change in result.results["changes"] if change["regression"]]
    assert {(change["run"], change["metric"], change["since"]) for change in regressions} == {
        (run_id, "latency_p50_ms", first["id"]) for run_id in ("001", "f01")
    }
    assert [run["regressed"] for run in result.results["trials"] + result.results["baselines"]] == [
        True,
        True,
    ]
    assert [recommendation["run"] for recommendation in result.results["recommendations"]] == [None]
    assert "latency went from" in result.output
    logged_runs = search_mlflow_runs(cli.output_dir, result.results["id"])
    assert [run.data.tags["verdict"] for run in logged_runs if "verdict" in run.data.tags] == [
        "regressed"
    ] * 2
    assert not any(run.data.tags.get("recommended") == "true" for run in logged_runs)
