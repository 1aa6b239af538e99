"""The time and memory that a command uses from its start to its exit."""

import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Measurement:
    """The field names are serialized in readings.json."""

    wall: float  # seconds
    cpu: float  # seconds, of the process and all its descendants
    peak_mb: float  # the largest resident set size among those processes

    def __add__(self, other: "Measurement") -> "Measurement":
        """Return the measurement of both commands run in sequence."""
        return Measurement(self.wall + other.wall, self.cpu + other.cpu, max(self.peak_mb, other.peak_mb))


def measure_command(
    command: list[object], directory: Path, expected_statuses: tuple[int, ...] = (0,)
) -> Measurement:
    """Run `command` in `directory`, and write its output to log.txt there."""
    arguments, log_path = list(map(str, command)), directory / "log.txt"
    env = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "PYTHON"))}
    env |= {"PYTHONPATH": str(REPOSITORY_ROOT), "TMPDIR": str(directory), "ORT_DISABLE_TELEMETRY": "1"}
    with log_path.open("wb") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=directory, env=env, stdout=log_file, stderr=log_file)
        _, wait_status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode not in expected_statuses:
        log_tail = log_path.read_text(errors="replace")[-3000:]
        raise ChildProcessError(
            f"{shlex.join(arguments)} exited with status {process.returncode}:\n{log_tail}"
        )
    return Measurement(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
