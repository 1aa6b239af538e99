"""The supervisor's edge cases, with a shell script in place of the step's interpreter."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.execution.supervisor import supervise_step
from orchestrator.redaction import use_secrets
from orchestrator.steps.messages import InputLocation, StepRequest
from tests.harness import kill_on_exit, wait_until

SEND_DONE = """send_status '{"stage": "last", "done": true}'"""


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    def supervise_script(script, timeout=60, inputs=None, on_status=lambda _: None):
        path = tmp_path / "interpreter"
        path.write_text(f'#!/bin/sh\npipe=/proc/$$/fd/$4\nsend_status() {{ echo "$1" > $pipe; }}\n{script}\n')
        path.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(path))
        log_path = str(tmp_path / "log")
        return supervise_step(
            StepRequest("label", "trial", [], inputs or {}, [], str(tmp_path), log_path, timeout), on_status
        )

    return supervise_script


def test_timeout_excludes_lock_waits(run_script):
    status = run_script(
        f"""send_status '{{"stage": "time", "waiting": true}}'; sleep 3; {SEND_DONE}""", timeout=2
    )
    assert (status.error, status.stage) == (None, "last")


def test_timeout_applies_to_step_that_hangs_before_reading_a_long_request(run_script):
    inputs = {"digest": InputLocation("images", ["a-file-name.png"] * 50_000, "")}
    assert "timed out after 0.3 s" in run_script("sleep 600", timeout=0.3, inputs=inputs).error


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("exit 0", "exited with status 0 before it had finished"),
        ("""printf '{"stage": "cut sho' > $pipe; kill -s BUS $$""", "bus error (SIGBUS)"),
        (f"kill -{signal.SIGRTMIN + 1} $$", f"ended by signal {signal.SIGRTMIN + 1}"),
    ],
)
def test_step_fails_when_it_exits_without_final_status(run_script, script, cause):
    assert cause in run_script(f"ulimit -c 0; {script}").error


def test_child_of_dead_step_does_not_block_and_is_killed(run_script, tmp_path):
    assert "status 3" in run_script("sleep 600 & echo $!; exit 3").error
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "log").read_text()))
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE, timeout=10)


def test_earlier_attempt_stays_in_log_and_does_not_affect_the_error(run_script, tmp_path):
    assert run_script("echo 'illegal address'; exit 1").error.startswith("CUDA illegal address")
    assert run_script("exit 1").error.startswith("exited with status 1")
    assert "illegal address" in (tmp_path / "log").read_text()


def test_cuda_message_in_log_of_successful_step_is_not_an_error(run_script):
    assert run_script(f"echo 'no illegal address here'; {SEND_DONE}").error is None


def test_secret_reaches_step_but_not_its_request_file_log_or_error(run_script, tmp_path):
    secret = "correct-horse-battery"
    script = f"""
        cp "$(cat)/request.json" {tmp_path}; echo "$ORCHESTRATOR_SECRETS" > {tmp_path}/environment
        printf 'token: correct-horse'; sleep 0.5; printf -- '-battery\\nunfinished {secret}' >&2
        send_status '{{"stage": "last", "done": true, "error": "rejected {secret}"}}'
    """
    with use_secrets({secret: "TOKEN"}):
        status = run_script(script, inputs={"digest": InputLocation(f"data/{secret}", [], "")})
    assert status.error == "rejected ***"
    assert (tmp_path / "log").read_text() == "token: ***\nunfinished ***"
    assert secret not in (tmp_path / "request.json").read_text()
    assert secret in (tmp_path / "environment").read_text()


def test_step_ends_while_a_fork_of_the_caller_holds_its_pipes_and_locks(run_script):
    def inherit_descriptors(_):
        links = list(Path("/proc/self/fd").iterdir())
        open_descriptors = [int(link.name) for link in links if link.exists()]
        process = subprocess.Popen(["sleep", "30"], pass_fds=open_descriptors)
        forks.append(stack.enter_context(kill_on_exit(process)))

    forks = []
    with ExitStack() as stack:
        assert run_script(SEND_DONE, on_status=inherit_descriptors).error is None
        assert forks[0].poll() is None


def test_step_runs_when_caller_has_over_1024_open_descriptors(run_script):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2048:
        pytest.skip("needs a limit of 2048 open files")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert run_script(SEND_DONE).error is None


def test_os_error_from_status_callback_propagates(run_script):
    def raise_broken_pipe(_):
        raise BrokenPipeError("the caller's pipe")

    with pytest.raises(BrokenPipeError, match="the caller's pipe"):
        run_script("""send_status '{"stage": "build"}'; sleep 600""", on_status=raise_broken_pipe)
