"""Cluster failures, with scripts in place of Slurm's commands and mocks in place of Ray."""

import os
import pickle
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.execution.factory import create_executor
from orchestrator.execution.probing import create_probe_request
from orchestrator.redaction import use_secrets
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.store import Store

SBATCH_UNREACHABLE = "echo 'Batch job submission failed: Unable to contact slurm controller' >&2; exit 1"
SBATCH_ACCEPT = "echo Submitted batch job $n"
RUNNING_JOB = "echo '1|RUNNING|good|None'"
DRAINED_REASON = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def run_probe(executor_name, directory, **request_fields):
    """Return the probe's status and the executor's notices."""
    notices, store = [], Store(directory / "store")
    config = compose_sweep([f"executor={executor_name}"])
    with (
        create_probe_request(ProbeSpec("none"), store, 60) as request,
        closing(create_executor(config, store, notices.append)) as executor,
    ):
        return executor.submit_step(replace(request, **request_fields), lambda _: None).result(60), notices


@pytest.fixture
def probe_fake_slurm(tmp_path, monkeypatch):
    """In the scripts, $n is the number of calls to that command so far."""
    slurm = pytest.importorskip("orchestrator.execution.slurm")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name, seconds in {
        "QUEUE_POLL": 0,
        "SUBMIT_RETRY": 0,
        "PENDING_NOTICE": 0,
        "CONTROLLER_TIMEOUT": 1,
    }.items():
        monkeypatch.setattr(slurm, f"_{name}_SECONDS", seconds)
    timeouts = {
        pattern: 1 if seconds < slurm.QUEUE_TIMEOUT_SECONDS else seconds
        for pattern, seconds in slurm._PENDING_TIMEOUTS.items()
    }
    monkeypatch.setattr(slurm, "_PENDING_TIMEOUTS", timeouts)

    def probe_with_scripts(sbatch=SBATCH_ACCEPT, squeue="echo '1|CANCELLED||None'", **request_fields):
        scripts = {"sbatch": sbatch, "squeue": f'case "$*" in *--states=all*) {squeue};; esac'}
        for name in ("sbatch", "squeue", "srun", "scancel", "sinfo", "sacct"):
            count_calls = 'echo "$*" >> "$0.calls"; n=$(wc -l < "$0.calls")'
            (tmp_path / name).write_text(f"#!/bin/sh\n{count_calls}\n{scripts.get(name, '')}\n")
            (tmp_path / name).chmod(0o755)
        return run_probe("slurm", tmp_path, **request_fields)

    return probe_with_scripts


def test_job_is_submitted_when_controller_returns(probe_fake_slurm):
    status, notices = probe_fake_slurm(
        f"if [ $n = 1 ]; then {SBATCH_UNREACHABLE}; fi; echo Submitted batch job 1"
    )
    assert status.error == "its Slurm job was cancelled"
    assert notices[0].startswith("Slurm is not responding")


def test_step_fails_when_controller_stays_unreachable(probe_fake_slurm):
    assert probe_fake_slurm(SBATCH_UNREACHABLE)[0].error.startswith("Slurm has not responded")


@pytest.mark.parametrize("reason", [DRAINED_REASON, "JobHeldAdmin"])
def test_job_is_reported_then_cancelled_when_pending_times_out(probe_fake_slurm, tmp_path, reason):
    status, notices = probe_fake_slurm(squeue=f"echo '1|PENDING||{reason}'")
    assert notices == [f"A Slurm job is pending: {reason}"]
    assert reason in status.error
    assert (tmp_path / "scancel.calls").read_text().splitlines()[0] == "1"


def test_job_is_not_cancelled_for_transient_reason_or_ordinary_queueing(probe_fake_slurm):
    cases = "1) echo '1|PENDING||InvalidAccount';; [2-9]) echo '1|PENDING||Priority';; *) echo '1|TIMEOUT||'"
    assert "time limit ran out" in probe_fake_slurm(squeue=f"case $n in {cases};; esac")[0].error


def test_node_is_excluded_and_probe_resubmitted_when_job_cannot_start(probe_fake_slurm):
    run_job = 'SLURM_JOB_ID=$n SLURMD_NODENAME=good bash "$1"'
    sbatch = f'if grep -q exclude=bad "$1"; then {run_job} & fi >/dev/null 2>&1; {SBATCH_ACCEPT}'
    status, notices = probe_fake_slurm(sbatch, "echo '1|FAILED|bad|None'; echo '2|RUNNING|good|None'")
    assert status.error is None
    assert "onnx" in status.value["versions"]
    assert notices[0].startswith("Node bad is excluded")


def test_sbatch_does_not_receive_mlflow_credentials(probe_fake_slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "secret")
    monkeypatch.setenv("LOADED_MODULE", "cuda")
    probe_fake_slurm(f'echo "$MLFLOW_TRACKING_PASSWORD,$LOADED_MODULE" > "$0.env"; {SBATCH_ACCEPT}')
    assert (tmp_path / "sbatch.env").read_text() == ",cuda\n"


def test_sbatch_variables_do_not_override_cluster_settings(probe_fake_slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "custom")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    probe_fake_slurm(f'echo "$SBATCH_JOB_NAME,$SBATCH_ACCOUNT" > "$0.env"; {SBATCH_ACCEPT}')
    assert (tmp_path / "sbatch.env").read_text() == ",lab\n"


def test_step_runs_when_sweep_runs_inside_an_array_job(probe_fake_slurm, tmp_path, monkeypatch):
    for name, value in {
        "ARRAY_JOB_ID": "77",
        "ARRAY_TASK_ID": "3",
        "NTASKS": "4",
        "CONF": "site.conf",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    run_job = 'SLURM_JOB_ID=$n SLURMD_NODENAME=good bash "$1" >/dev/null 2>&1'
    status, _ = probe_fake_slurm(
        f'echo "$SLURM_CONF" > "$0.env"; ({run_job} &); {SBATCH_ACCEPT}', RUNNING_JOB
    )
    assert status.error is None
    assert (tmp_path / "sbatch.env").read_text() == "site.conf\n"


def test_secret_reaches_slurm_job_but_not_its_script_or_pickle(probe_fake_slurm, tmp_path):
    secret = "correct-horse-battery"
    log_path = tmp_path / secret  # the step can write its log only if its request is restored
    run_job = 'SLURM_JOB_ID=$n SLURMD_NODENAME=good bash "$1" >/dev/null 2>&1'
    sbatch = f'cp -r "$(dirname "$1")" {tmp_path}/job; ({run_job} &); {SBATCH_ACCEPT}'
    with use_secrets({secret: "TOKEN"}):
        status, _ = probe_fake_slurm(sbatch, RUNNING_JOB, log_path=str(log_path))
    assert status.error is None
    assert log_path.exists()
    job_files = list((tmp_path / "job").iterdir())
    assert {path.suffix for path in job_files} == {".sh", ".pkl"}
    assert not any(secret.encode() in path.read_bytes() for path in [*job_files, tmp_path / "sbatch.calls"])


def test_step_fails_when_sbatch_hangs(probe_fake_slurm, monkeypatch):
    monkeypatch.setattr("orchestrator.execution.slurm._COMMAND_TIMEOUT_SECONDS", 0.5)
    assert "sbatch timed out after 0.5 s" in probe_fake_slurm("exec sleep 600")[0].error


def test_ray_task_reports_node_id_when_orchestrator_cannot_be_imported():
    module = pytest.importorskip("orchestrator.execution.ray")
    node_script = """if True:
        import pickle, sys, types, ray
        sys.modules["orchestrator"] = None
        ray.get_runtime_context = lambda: types.SimpleNamespace(get_node_id=lambda: "node-1")
        run_task, payload = pickle.load(sys.stdin.buffer)
        print(*run_task(payload))
    """
    payload = pickle.dumps((module.run_step_on_node, None))
    task = module.ray.cloudpickle.dumps((module._create_task_function(), payload))
    output = subprocess.check_output([sys.executable, "-c", node_script], input=task)
    assert output.startswith(b"node-1 it cannot load the orchestrator (ModuleNotFoundError")


def test_step_fails_when_ray_head_is_lost(tmp_path, monkeypatch):
    module = pytest.importorskip("orchestrator.execution.ray")

    def list_nodes():
        raise module.exceptions.RpcError("the head is gone")

    monkeypatch.setattr(module, "_connect_cluster", lambda _: None)
    remote_function = SimpleNamespace(options=lambda **_: None)
    monkeypatch.setattr(
        module, "ray", SimpleNamespace(remote=lambda _: remote_function, nodes=list_nodes, shutdown=list)
    )
    assert run_probe("ray", tmp_path)[0].error == "Ray could not run it: the head is gone"
