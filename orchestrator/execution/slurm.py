"""Running steps as Slurm jobs, through submitit."""

import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError

from orchestrator.config.schema import SweepConfig
from orchestrator.errors import BackendError, ConfigError
from orchestrator.execution.base import MessageCallback
from orchestrator.execution.node import JobResult, NodeRejection, RemoteStepRequest, run_step_on_node
from orchestrator.execution.remote import (
    CANCEL_TIMEOUT_SECONDS,
    QUEUE_TIMEOUT_SECONDS,
    NodeLostError,
    RemoteExecutor,
)
from orchestrator.redaction import extract_secrets, restore_secrets
from orchestrator.steps.specs import ProbeSpec
from orchestrator.storage.store import Store

_TIME_LIMIT_MARGIN_MINUTES = 15  # for start-up and lock waits, which `timeout` does not count
_QUEUE_POLL_SECONDS = 3.0  # between two squeue calls, for all jobs together
_SUBMIT_RETRY_SECONDS = 30.0
_CONTROLLER_TIMEOUT_SECONDS = 600.0
_COMMAND_TIMEOUT_SECONDS = 180.0  # sbatch itself retries a busy controller for two minutes
_PENDING_NOTICE_SECONDS = 5.0  # before the user is told why a job is pending
_NODE_LOSS_STATES = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")
_FAILURE_MESSAGES = {
    "TIMEOUT": "Slurm's time limit ran out (the setting is cluster.minutes)",
    "OUT_OF_MEMORY": "Slurm killed it for lack of memory (the setting is cluster.memory_gb)",
    "CANCELLED": "its Slurm job was cancelled",
    "DEADLINE": "its Slurm job missed its deadline",
}
_UNLISTED_STATE = "UNLISTED"  # not a Slurm state: squeue no longer lists the job
_TERMINAL_STATES = (*_NODE_LOSS_STATES, *_FAILURE_MESSAGES, "COMPLETED", "FAILED", _UNLISTED_STATE)
# submitit's parameter -> the suffix of sbatch's environment variable
_SBATCH_VARIABLES = {
    "job_name": "JOB_NAME", "time": "TIMELIMIT", "mem": "MEM_PER_NODE", "gres": "GRES",
    "partition": "PARTITION", "account": "ACCOUNT", "qos": "QOS", "constraint": "CONSTRAINT",
}  # fmt: skip
# A sweep that runs inside a job must not pass that job's variables on. With SLURM_ARRAY_JOB_ID, for example,
# submitit looks for another job's pickle. submitit.helpers.clean_env would change os.environ, and would also
# remove SLURM_CONF and the user's SBATCH_* options.
_OUTER_JOB_VARIABLE = re.compile(r"(SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$)|SLURMD_|SRUN_|SUBMITIT_).*")
_CONTROLLER_UNREACHABLE = re.compile(
    r"Unable to contact|timed out|temporarily un|Zero Bytes|Communication \w+ failure|standby"
)
# The seconds that a job may be pending for, by the first pattern that matches its reason.
_PENDING_TIMEOUTS = {
    # An unsatisfiable request. These reasons also appear briefly while the controller updates its state.
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|NotAllowed|Max\w*Per(Job|Node|Limit)|QOSMin": 6.0,
    r"Invalid": 120.0,  # can persist until the scheduler's next pass
    # Ordinary queueing, and limits that clear as other jobs end. A quota of minutes does not clear.
    r"^(|None|Priority|Resources|BeginTime|Dependency|Licenses|Reservation|Prolog|Cleaning)$"
    r"|WaitingForScheduling|May be reserved|^(Assoc|QOS|Max)(?!.*(?<!Run)Minutes)": QUEUE_TIMEOUT_SECONDS,
    r"": 1800.0,  # such as drained nodes, a partition that is down, or a hold
}


class _QueueEntry(NamedTuple):
    state: str
    node: str = ""
    reason: str = ""


class _JobSubmitter(submitit.SlurmExecutor):
    """Runs sbatch with its own environment, which includes `secret_environment`, and with a timeout."""

    def __init__(self, directory: Path, secret_environment: dict[str, str]) -> None:
        super().__init__(directory)
        self._secret_environment = secret_environment

    def _submit_command(self, command: str) -> submitit.Job[Any]:
        script_path = self.folder / "job.sh"
        script_path.write_text(self._make_submission_file_text(command, uuid.uuid4().hex))
        environment = self._create_environment()
        output = _run_command(*self._make_submission_command(script_path), environment=environment)
        return self.job_class(self.folder, self._get_job_id_from_submission_command(output), tasks=[0])

    def _create_environment(self) -> dict[str, str]:
        # sbatch's variables override the job script, which holds the cluster.* settings.
        option_names = [name for key, name in _SBATCH_VARIABLES.items() if self.parameters.get(key)]
        unset_names = {
            f"SBATCH_{name}" for name in [*option_names, "OUTPUT", "ERROR", "REQUEUE", "ARRAY_INX"]
        }
        environment = {
            name: value
            for name, value in os.environ.items()
            # Slurm stores a job's environment, and no step needs MLflow's credentials.
            if not (name in unset_names or name.startswith("MLFLOW_") or _OUTER_JOB_VARIABLE.fullmatch(name))
        }
        return environment | self._secret_environment


def _get_pending_timeout(reason: str) -> float:
    return next(seconds for pattern, seconds in _PENDING_TIMEOUTS.items() if re.search(pattern, reason))


def _run_step_in_job(payload: bytes) -> JobResult:
    # submitit ignores SIGTERM, so a preempted job would survive and report its killed step as a crash.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return run_step_on_node(pickle.loads(restore_secrets(payload)), os.environ["SLURMD_NODENAME"])


def _run_command(*command: str, environment: dict[str, str] | None = None) -> str:
    try:
        process = subprocess.run(
            command,
            capture_output=True,
            text=True,
            check=False,
            env=environment,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise BackendError(f"{command[0]} timed out after {_COMMAND_TIMEOUT_SECONDS:g} s") from None
    if process.returncode:
        raise BackendError(f"{command[0]} failed: {process.stderr.strip()}")
    return process.stdout


class SlurmExecutor(RemoteExecutor):
    display_name = "the Slurm cluster"

    def __init__(self, config: SweepConfig, store: Store, log_message: MessageCallback) -> None:
        if not all(map(shutil.which, ["sbatch", "srun", "squeue", "scancel", "sinfo"])):
            raise ConfigError(
                "executor=slurm needs Slurm's commands, such as sbatch. Run it on a login node."
            )
        super().__init__(config, store, log_message)
        self._job_name = f"orchestrator-{self._shared_directory.name[:12]}"
        self._minutes = config.cluster.minutes or math.ceil(config.timeout / 60) + _TIME_LIMIT_MARGIN_MINUTES
        self._queue: dict[str, _QueueEntry] = {}  # by job id
        self._queue_lock = threading.Lock()
        self._last_query_time = self._last_response_time = time.monotonic()

    def _has_gpus(self) -> bool:
        partitions = self._cluster.partition or os.environ.get("SBATCH_PARTITION")
        for line in _run_command("sinfo", "--noheader", "--format=%P %G").splitlines():
            name, resources = line.split(maxsplit=1)
            is_selected = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
            if is_selected and "gpu" in resources:
                return True
        return False

    def _run_job(
        self, request: RemoteStepRequest, needs_gpu: bool, excluded_nodes: list[str]
    ) -> Iterator[JobResult | None]:
        job = yield from self._submit_job(request, needs_gpu, excluded_nodes)
        submit_time = time.monotonic()
        if (yield from self._wait_for_result(job, submit_time)):
            with suppress(FailedJobError):
                result = job.result()
                shutil.rmtree(job.paths.folder, ignore_errors=True)
                yield result
                return
        while (entry := self._get_queue_entry(job.job_id, submit_time)).state == "PENDING":
            yield None  # until squeue reports the node
        cause = self._describe_missing_result(job.paths.stdout)
        if not entry.node or request.start_marker in request.shared_directory.iterdir():
            raise BackendError(cause)
        yield NodeRejection(entry.node, cause)

    def _submit_job(
        self, request: RemoteStepRequest, needs_gpu: bool, excluded_nodes: list[str]
    ) -> Generator[None, None, submitit.Job[JobResult]]:
        """Submit a job. Retry while the controller is unreachable or the user is at the job limit."""
        payload, secret_environment = extract_secrets(pickle.dumps(request))
        submitter = _JobSubmitter(request.status_path.with_suffix(""), secret_environment)
        start_time = last_response_time = time.monotonic()
        submitter.update_parameters(**self._create_job_parameters(needs_gpu, excluded_nodes))
        while True:
            try:
                return submitter.submit(_run_step_in_job, payload)
            except (BackendError, FailedJobError) as error:
                message = " ".join(str(error).split())
            can_queue = (
                request.step.kind != ProbeSpec.kind and time.monotonic() < start_time + QUEUE_TIMEOUT_SECONDS
            )
            if "MaxSubmitJob" in message and can_queue:
                self._log_once("Slurm's limit on submitted jobs is reached. Waiting for a job to end.")
                last_response_time = time.monotonic()
            elif not _CONTROLLER_UNREACHABLE.search(message):
                raise BackendError(f"Slurm refused the job: {message}")
            elif time.monotonic() > last_response_time + _CONTROLLER_TIMEOUT_SECONDS:
                raise BackendError(
                    f"Slurm has not responded for {_CONTROLLER_TIMEOUT_SECONDS:g} s: {message}"
                )
            else:
                self._log_once(
                    f"Slurm is not responding. Retrying for up to {_CONTROLLER_TIMEOUT_SECONDS:g} s."
                )
            self._cancelled.wait(_SUBMIT_RETRY_SECONDS)
            yield None

    def _create_job_parameters(self, needs_gpu: bool, excluded_nodes: list[str]) -> dict[str, Any]:
        cluster = self._cluster
        return {
            "job_name": self._job_name,
            "time": self._minutes,
            "cpus_per_task": cluster.cpus,
            "mem": cluster.memory_gb and f"{math.ceil(cluster.memory_gb * 1024)}M",
            "gres": ":".join(filter(None, ["gpu", cluster.gpu_type, "1"])) if needs_gpu else None,
            "partition": cluster.partition,
            "account": cluster.account,
            "qos": cluster.qos,
            "constraint": cluster.constraint,
            "exclude": ",".join(excluded_nodes) or None,
            "wckey": None,
            "use_srun": False,
            "stderr_to_stdout": True,
            "additional_parameters": {
                "no-requeue": True
            },  # resubmitting a lost step avoids the requeue delay
        }

    def _wait_for_result(
        self, job: submitit.Job[JobResult], submit_time: float
    ) -> Generator[None, None, bool]:
        """Poll until `job` has written its result (True) or has ended without one (False)."""
        pending_timeout, pending_since = math.inf, submit_time
        while not job.paths.result_pickle.exists():
            entry = self._get_queue_entry(job.job_id, submit_time)
            if entry.state == "PENDING":
                now = time.monotonic()
                if (reason_timeout := _get_pending_timeout(entry.reason)) != pending_timeout:
                    pending_timeout, pending_since = reason_timeout, now
                if entry.reason not in ("", "None") and now > submit_time + _PENDING_NOTICE_SECONDS:
                    self._log_once(f"A Slurm job is pending: {entry.reason}")
                if now > pending_since + pending_timeout:
                    job.cancel(check=False)
                    raise BackendError(
                        f"Slurm did not start a job of {self._cluster.cpus} CPUs and {self._minutes} minutes "
                        f"({entry.reason}, for {pending_timeout:g} s). Check the cluster.* settings against "
                        "the partition's limits, and the state of its nodes with sinfo."
                    )
            # Listing the directory makes NFS revalidate a result that was just written.
            if entry.state in _TERMINAL_STATES and job.paths.result_pickle not in job.paths.folder.iterdir():
                if entry.state in _NODE_LOSS_STATES:
                    raise NodeLostError(entry.state)
                if entry.state in _FAILURE_MESSAGES:
                    raise BackendError(_FAILURE_MESSAGES[entry.state])
                return False
            yield None
        return True

    def _describe_missing_result(self, log_path: Path) -> str:
        if not log_path.exists():
            return (
                f"its Slurm job could not write to {self._store.root.parent}, and output_dir must be shared"
            )
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"its Slurm job ended with no result: {last_line}"

    def _get_queue_entry(self, job_id: str, submit_time: float) -> _QueueEntry:
        """Return the job's state from squeue. submitit uses sacct, which is empty if accounting is off."""
        with self._queue_lock:
            if (now := time.monotonic()) > self._last_query_time + _QUEUE_POLL_SECONDS:
                self._last_query_time = now
                try:
                    records = (line.split("|", maxsplit=3) for line in self._list_jobs("--states=all"))
                    self._queue = {record[0]: _QueueEntry(*record[1:]) for record in records}
                    self._last_response_time = now
                except BackendError:
                    if now > max(self._last_response_time, submit_time) + _CONTROLLER_TIMEOUT_SECONDS:
                        raise
            default_state = _UNLISTED_STATE if self._last_response_time > submit_time else "PENDING"
            return self._queue.get(job_id, _QueueEntry(default_state))

    def _list_jobs(self, *options: str) -> list[str]:
        command = ["squeue", "--all", "--noheader", f"--name={self._job_name}", "--format=%i|%T|%N|%r"]
        return _run_command(*command, *options).splitlines()

    def _disconnect_cluster(self) -> None:
        deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
        with suppress(BackendError):  # jobs also stop when the sweep's lock is released
            _run_command("scancel", f"--name={self._job_name}")
            while self._list_jobs() and time.monotonic() < deadline:
                time.sleep(0.5)
