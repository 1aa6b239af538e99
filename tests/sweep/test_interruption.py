"""Sweeps whose parent process is signalled, runs out of disk space, or shares its output_dir."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.harness import (
    FAST_OVERRIDES,
    LENIENT_OVERRIDES,
    FaultInjector,
    assert_fully_logged,
    find_partial_files,
    kill_on_exit,
    load_all_results,
    search_mlflow_runs,
    wait_until,
)
from tests.models import save_model_and_data

TWO_TRIAL_ARGUMENTS = ["-m", *FAST_OVERRIDES, "calib.size=16,32", "jobs=1"]
LAST_TRIAL_LABEL = "trial net minmax size=32"
CATCHABLE_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
SIGNALS = [*CATCHABLE_SIGNALS, signal.SIGKILL]
OUTPUT_OPTIONS = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def reset_signal_handlers():
    """Undo the SIG_IGN that the tests inherit from nohup or from a shell's background job."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


@pytest.fixture(scope="module")
def interrupted_sweep(shared_cli):
    """One command, interrupted by each signal while its last trial hangs, and then run to completion."""
    injector, output_dir = FaultInjector(shared_cli.directory, shared_cli.env), shared_cli.output_dir
    arguments = [*TWO_TRIAL_ARGUMENTS, *save_model_and_data(shared_cli.directory)]
    interruptions, stored_entries = {}, []
    for signal_number in SIGNALS:
        faults = {LAST_TRIAL_LABEL: "hang"} | ({"parent": "pause"} if signal_number == signal.SIGKILL else {})
        injector.set_faults(faults)
        parent = shared_cli.start_process(
            *arguments, start_new_session=True, preexec_fn=reset_signal_handlers
        )
        with kill_on_exit(parent):
            wait_until(
                lambda faults=faults: set(injector.read_events("injected")) == set(faults), process=parent
            )
            os.killpg(parent.pid, signal_number)  # a terminal signals the whole process group
            output = parent.communicate(timeout=120)[0]
        interruptions[signal_number] = SimpleNamespace(
            exit_status=parent.returncode,
            output=output,
            surviving_processes=injector.list_surviving_processes(),
            partial_files=find_partial_files(output_dir),
            results=json.loads((output_dir / "latest/results.json").read_text()),
        )
        stored_entries += injector.read_events("stored")
        injector.clear_events()
    unfinished_mlflow_runs = [run for run in search_mlflow_runs(output_dir) if run.info.status == "RUNNING"]
    injector.set_faults({})
    return SimpleNamespace(
        interruptions=interruptions,
        stored_entries=stored_entries,
        unfinished_mlflow_runs=unfinished_mlflow_runs,
        rerun=shared_cli.run_command(*arguments),
        injector=injector,
    )


@pytest.mark.parametrize("signal_number", SIGNALS)
def test_no_process_survives_when_parent_is_signalled(interrupted_sweep, signal_number):
    assert not interrupted_sweep.interruptions[signal_number].surviving_processes


@pytest.mark.parametrize("signal_number", CATCHABLE_SIGNALS)
def test_sweep_stops_cleanly_on_catchable_signal(interrupted_sweep, signal_number):
    interruption = interrupted_sweep.interruptions[signal_number]
    assert interruption.exit_status == 128 + signal_number
    assert "Finished work is kept" in interruption.output
    assert "Traceback" not in interruption.output
    assert not interruption.partial_files
    assert interruption.results["status"] == "interrupted"
    assert [trial["status"] for trial in interruption.results["trials"]] == ["ok"]


def test_rerun_cleans_up_after_sigkill(interrupted_sweep):
    output_dir = interrupted_sweep.rerun.output_dir
    assert interrupted_sweep.interruptions[signal.SIGKILL].partial_files
    assert interrupted_sweep.unfinished_mlflow_runs
    assert not find_partial_files(output_dir)
    all_results = load_all_results(output_dir)
    assert sorted(results["status"] for results in all_results) == ["finished", *["interrupted"] * 4]
    for results in all_results:
        assert_fully_logged(output_dir, results)


def test_rerun_computes_only_missing_entries(interrupted_sweep):
    injector = interrupted_sweep.injector
    assert injector.read_events("started") == ["probe", LAST_TRIAL_LABEL]
    stored_entries = interrupted_sweep.stored_entries + injector.read_events("stored")
    assert len(stored_entries) == len(set(stored_entries))
    assert [trial["reused"] for trial in interrupted_sweep.rerun.trials] == [True, False]


def limit_file_size(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (0, 0))


@pytest.fixture
def disk(cli):
    """A private tmpfs for output_dir. Where mounting is not permitted, RLIMIT_FSIZE simulates a full disk."""
    cli.output_dir.mkdir()
    mount = 'unshare -Urm sh -c \'mount -t tmpfs -o size=32m tmpfs "$0" && echo ready && read _\' "$0"'
    command = ["sh", "-c", f"exec {mount}", cli.output_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **OUTPUT_OPTIONS) as mount_process:
        if mount_process.stdout.readline() != "ready\n":
            cli.env["PYTHONDONTWRITEBYTECODE"] = "1"  # under the limit, Python may write truncated .pyc files
            yield SimpleNamespace(
                command_prefix=[],
                output_dir=cli.output_dir,
                fill_space=limit_file_size,
                free_space=lambda: None,
                expected_error="File too large",
            )
            return
        mounted_directory = Path(f"/proc/{mount_process.pid}/root{cli.output_dir}")
        filler_file = mounted_directory / "filler"

        def fill_space(_):
            with pytest.raises(OSError, match="No space"):
                filler_file.write_bytes(bytes(33 << 20))

        yield SimpleNamespace(
            command_prefix=[
                "nsenter",
                f"--target={mount_process.pid}",
                "--user",
                "--mount",
                "--preserve-credentials",
            ],
            output_dir=mounted_directory,
            fill_space=fill_space,
            free_space=filler_file.unlink,
            expected_error="No space left on device",
        )


def test_sweep_reports_full_disk_and_keeps_finished_work(cli, disk, tmp_path):
    injector = FaultInjector(tmp_path, cli.env)
    arguments = [*TWO_TRIAL_ARGUMENTS, *save_model_and_data(tmp_path), f"output_dir={cli.output_dir}"]
    command = [*disk.command_prefix, sys.executable, "-m", "orchestrator", *arguments]
    injector.set_faults({LAST_TRIAL_LABEL: "pause", "parent": "pause"})
    with kill_on_exit(subprocess.Popen(command, env=cli.env, **OUTPUT_OPTIONS)) as parent:
        wait_until(lambda: len(set(injector.read_events("injected"))) == 2, process=parent)
        disk.fill_space(injector.list_processes())
        injector.resume_paused()
        output = parent.communicate(timeout=120)[0]
    assert parent.returncode == 1, output
    assert disk.expected_error in output.split("error: ")[-1]
    assert "Traceback" not in output
    assert not injector.list_surviving_processes()
    assert not find_partial_files(disk.output_dir)
    assert len(load_all_results(disk.output_dir)) == 1  # results.json is still valid JSON

    disk.free_space()
    injector.set_faults({})
    injector.clear_events()
    rerun = subprocess.run(command, timeout=300, env=cli.env, **OUTPUT_OPTIONS)
    assert rerun.returncode == 0, rerun.stdout
    assert injector.read_events("started") == ["probe", LAST_TRIAL_LABEL]
    copy_directory = tmp_path / "copy"
    copy_directory.mkdir()
    (copy_directory / "mlflow.db").write_bytes((disk.output_dir / "mlflow.db").read_bytes())
    for results in load_all_results(disk.output_dir):
        assert_fully_logged(copy_directory, results)


def test_concurrent_sweeps_share_steps_and_both_complete(cli, tmp_path):
    injector = FaultInjector(tmp_path, cli.env)
    arguments = ["-m", *save_model_and_data(tmp_path), *LENIENT_OVERRIDES, "backend=onnxruntime", "jobs=2"]
    injector.set_faults({"prepare net": "pause"})  # guarantees that the sweeps overlap
    with (
        kill_on_exit(cli.start_process(*arguments, "calib.size=16,32")) as first,
        kill_on_exit(cli.start_process(*arguments, "calib.size=32,48")) as second,
    ):
        wait_until(lambda: injector.read_events("started").count("prepare net") == 2, process=first)
        injector.resume_paused()
        outputs = [process.communicate(timeout=600)[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    begun_entries = injector.read_events("began")
    assert len(begun_entries) == len(set(begun_entries))
    all_results = load_all_results(cli.output_dir)
    trials_by_size = [
        {trial["params"]["calib.size"]: trial for trial in results["trials"]} for results in all_results
    ]
    assert sorted(map(list, trials_by_size)) == [[16, 32], [32, 48]]
    assert trials_by_size[0][32]["metrics"] == trials_by_size[1][32]["metrics"]
    for results in all_results:
        assert_fully_logged(cli.output_dir, results)
        sweep_directory = cli.output_dir / "sweeps" / results["id"]
        for trial in results["trials"]:
            assert all((sweep_directory / path).is_file() for path in trial["artifacts"].values())
    assert not find_partial_files(cli.output_dir)
