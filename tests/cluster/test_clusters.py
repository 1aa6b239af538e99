"""The same sweeps on a real Ray cluster and a real Slurm cluster."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.clusters import RayCluster, SlurmCluster
from tests.conftest import CommandResult
from tests.harness import find_partial_files, kill_on_exit, wait_until

pytestmark = pytest.mark.cluster

DEMO_ARGUMENTS = ["-m", "backend=onnxruntime", "repair=never", "latency.seconds=0.05"]
PAUSED_STEPS = ["trial digits minmax size=64", "trial digits minmax size=128"]
CRASHING_STEP, HANGING_STEP = "trial digits minmax size=32", "trial digits minmax size=16"
FAULTS = dict.fromkeys(PAUSED_STEPS, "pause") | {CRASHING_STEP: "segfault", HANGING_STEP: "hang"}


@pytest.fixture(scope="module", params=[RayCluster, SlurmCluster])
def cluster(request):
    directory = Path(tempfile.mkdtemp())  # pytest's own paths are too long for Unix sockets
    with closing(request.param(directory, FAULTS)) as instance:
        instance.start_daemons()
        yield instance
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def local_sweep(shared_cli):
    return shared_cli.run_command(*DEMO_ARGUMENTS, "calib.size=64,128")


@pytest.fixture(scope="module")
def remote_sweep(cluster):
    """One trial segfaults, and a node is lost while each of the cluster's two CPUs runs another trial."""
    arguments = [*DEMO_ARGUMENTS, *cluster.overrides, "calib.size=32,64,128", "jobs=2"]
    with kill_on_exit(cluster.cli.start_process(*arguments)) as process:
        wait_until(
            lambda: set(PAUSED_STEPS) <= set(cluster.injector.read_events("injected")), process=process
        )
        cluster.kill_node()
        cluster.injector.resume_paused()
        output = process.communicate(timeout=300)[0]
    cluster.restore_node()
    result = CommandResult(process.returncode, output, cluster.cli.output_dir)
    return SimpleNamespace(
        **vars(result),
        sweep_directory=result.sweep_directory,
        trials=result.trials,
        started_steps=cluster.injector.read_events("started"),
        partial_files=find_partial_files(result.output_dir),
    )


def test_caches_and_accuracies_equal_those_of_a_local_sweep(remote_sweep, local_sweep):
    assert [trial["status"] for trial in remote_sweep.trials] == ["failed", "ok", "ok"], remote_sweep.output
    for remote_trial, local_trial in zip(remote_sweep.trials[1:], local_sweep.trials, strict=True):
        cache = (remote_sweep.sweep_directory / remote_trial["artifacts"]["cache"]).read_bytes()
        assert cache == (local_sweep.sweep_directory / local_trial["artifacts"]["cache"]).read_bytes()
        for metric in ("top1", "top1_float", "agreement"):
            assert remote_trial["metrics"][metric] == local_trial["metrics"][metric]
        assert remote_trial["metrics"]["latency_p50_ms"] > 0
    assert not remote_sweep.partial_files


def test_step_is_resubmitted_when_its_node_is_lost(remote_sweep):
    assert max(remote_sweep.started_steps.count(label) for label in PAUSED_STEPS) == 2
    assert "runs again, since it was lost with its node" in remote_sweep.output


def test_step_is_not_resubmitted_when_it_crashes(remote_sweep):
    assert (remote_sweep.exit_status, remote_sweep.started_steps.count(CRASHING_STEP)) == (1, 1)
    trial = remote_sweep.trials[0]
    assert "segmentation fault" in trial["error"]
    assert "in simulate_segfault" in (remote_sweep.sweep_directory / trial["artifacts"]["log"]).read_text()


@pytest.mark.usefixtures("remote_sweep")  # for its store entries
@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_remote_jobs_end_when_sweep_receives_a_signal(cluster, signal_number, exit_status):
    cluster.injector.clear_events()
    with kill_on_exit(
        cluster.cli.start_process(
            *DEMO_ARGUMENTS,
            *cluster.overrides,
            "calib.size=16,64",
            # A shell starts background jobs with SIGINT ignored, which the sweep would inherit.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    ) as process:
        wait_until(lambda: HANGING_STEP in cluster.injector.read_events("injected"), 120, process)
        process.send_signal(signal_number)
        assert process.wait(60) == exit_status
    if signal_number == signal.SIGINT:
        assert cluster.is_idle()
        assert not find_partial_files(cluster.cli.output_dir)
    wait_until(cluster.is_idle, 60)


def test_unsatisfiable_resource_request_is_an_error(cluster):
    causes = {
        "cluster.memory_gb=9999": "no node has the resources that a step requests (1 CPU, 1 GPU, 9999 GB)"
    }
    if isinstance(cluster, SlurmCluster):
        causes = {
            "cluster.memory_gb=9999": "Slurm refused the job",
            "cluster.minutes=121": "PartitionTimeLimit",
        }
    for override, cause in causes.items():
        assert cause in cluster.cli.run_command(*cluster.overrides, override, expected_status=2).output
    assert cluster.is_idle()


def run_fake_steps(cluster, names, thread="main"):
    command = [
        sys.executable,
        "-m",
        "tests.execution.fake_sweep",
        json.dumps([names]),
        thread,
        *cluster.overrides,
    ]
    output = subprocess.check_output(command, cwd=cluster.directory, env=cluster.env, timeout=120)
    return json.loads(output.splitlines()[-1])


def test_steps_lock_their_assigned_gpu_and_use_one_gpu_model(cluster):
    sweep = run_fake_steps(cluster, ["1", "2", "3"])
    for status in sweep["statuses"].values():
        assert status["error"] is None
        value = status["value"]
        assert value["visible"] in ("0", "1")
        assert value["locks"] == [f"gpu-{value['gpu']}", "cpu"]
        assert sweep["hardware"].startswith(f"{value['model']}, in the")
    if isinstance(cluster, RayCluster):
        assert "is excluded: it does not match the sweep's environment: expected gpu=" in sweep["notices"][0]
    assert sweep["is_process_state_unchanged"]


def test_executor_works_on_a_worker_thread_and_leaves_process_state_unchanged(cluster):
    sweep = run_fake_steps(cluster, ["1"], thread="worker")
    assert sweep["statuses"]["1"]["error"] is None
    assert sweep["is_process_state_unchanged"]


def test_node_is_excluded_when_its_gpu_breaks(cluster):
    sweep = run_fake_steps(cluster, ["breaks"])
    for state_file in cluster.directory.glob("broken-*"):
        state_file.unlink()
    assert "is excluded: the GPU does not answer" in sweep["notices"][0]
    # No other node has this GPU model, so the step cannot be rescheduled.
    assert "A node was excluded: the GPU does not answer" in sweep["statuses"]["breaks"]["error"]


def test_slurm_node_is_excluded_when_it_lacks_the_python_environment(cluster):
    if isinstance(cluster, RayCluster):
        pytest.skip("its workers have already imported the orchestrator")
    (cluster.directory / "missing-submitit").touch()
    output = cluster.cli.run_command(*cluster.overrides, expected_status=2).output
    (cluster.directory / "missing-submitit").unlink()
    assert "Node only is excluded: its Slurm job ended with no result" in output
