"""However a sweep ends, `latest` shows that ending, with the exit status of the process."""

import errno
import json
import os
import subprocess

import pytest

from orchestrator.cli.main import main
from orchestrator.reporting.outcome import save_finished_sweep
from orchestrator.results.layout import OutputLayout, generate_sweep_id, load_sweep
from orchestrator.results.schema import SweepResults, TrackingInfo


@pytest.fixture
def layout(tmp_path, monkeypatch):
    """The output directory `nights`, whose latest sweep succeeded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr("orchestrator.api.MlflowLogger.on_sweep_start", lambda *_: None)
    layout = OutputLayout(tmp_path / "nights")
    (directory := layout.sweeps_directory / generate_sweep_id()).mkdir(parents=True)
    SweepResults.create(directory, "", TrackingInfo("", ""), status="finished", exit_status=0).save()
    layout.set_latest_sweep(directory)
    return layout


def test_sweep_finishes_after_its_reader_exits(cli):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    arguments = ["backend=simulate", "calib.size=16", "model.eval_size=16", "max_drop=100"]
    with cli.start_process(*arguments, stdout=write_descriptor, stderr=subprocess.STDOUT) as process:
        os.close(write_descriptor)
    results = json.loads((cli.output_dir / "latest/results.json").read_text())
    assert (process.returncode, results["status"], results["exit_status"]) == (0, "finished", 0)


@pytest.mark.parametrize(("can_save_again", "expected_status"), [(True, 1), (False, 0)])
def test_exit_status_is_the_recorded_one_when_a_report_has_no_space(
    layout, monkeypatch, can_save_again, expected_status
):
    def raise_no_space(_):
        if not can_save_again:
            monkeypatch.setattr(SweepResults, "save", raise_no_space)
        raise OSError(errno.ENOSPC, "No space left on device", "report.html")

    monkeypatch.setattr("orchestrator.reporting.outcome.write_reports", raise_no_space)
    results, notices = load_sweep(layout.root), []
    save_finished_sweep(results, layout, notices.append)
    saved_results = load_sweep(layout.root)
    assert (saved_results.status, saved_results.exit_status) == ("finished", expected_status)
    assert results.exit_status == expected_status
    assert "No space left on device" in notices[0]


@pytest.mark.parametrize(
    ("arguments", "sweep_text", "message"),
    [
        (["output_dir=nights", "calib.algo=banana"], "jobs: 1", "banana"),
        ([], "output_dir: nights\nmax_drop: 0,5", "is ambiguous"),
        ([], "output_dir: nights\nmodel: [absent]\njobs: many", "absent"),
        (["output_dir=${oc.env:NIGHTS}", "model=absent"], "a: [", "absent"),
        (["output_dir=nights", "mlflow.tracking_uri=reader:tulip4821@server"], "jobs: 1", "needs a server"),
        (
            ["output_dir=nights", "model.path=absent.onnx", "model.calib_data=."],
            "backend: simulate",
            "absent.onnx",
        ),
    ],
)
def test_latest_shows_the_failure_after_exit_status_2(
    layout, tmp_path, monkeypatch, arguments, sweep_text, message
):
    monkeypatch.setenv("NIGHTS", "nights")
    (tmp_path / "conf/sweep").mkdir(parents=True)
    (tmp_path / "conf/sweep/night.yaml").write_text(sweep_text)
    assert main(["--config-dir=conf", "+sweep=night", *arguments]) == 2
    results = load_sweep(layout.root)
    assert (results.status, results.exit_status) == ("failed", 2)
    assert "tulip4821" not in results.command
    for filename in ("results.json", "summary.md", "junit.xml", "report.html"):
        assert message in (layout.latest_link / filename).read_text()


@pytest.mark.parametrize("option", ["--dry-run", "--cfg=job"])
def test_invalid_dry_run_leaves_latest_unchanged(layout, option):
    assert main([option, "output_dir=nights", "calib.algo=banana"]) == 2
    assert load_sweep(layout.root).exit_status == 0
