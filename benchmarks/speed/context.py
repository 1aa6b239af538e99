"""The inputs, virtual environments and temporary directories that workloads run with."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.environments import ensure_environment
from benchmarks.speed.measurement import Measurement, measure_command

_OVER_BUDGET_STATUS = 3  # expected with random weights, and with few evaluation samples
_warm_scripts: set[str] = set()  # the scripts whose libraries are in the page cache


@dataclass(frozen=True)
class BenchmarkContext:
    model_directory: Path
    image_directory: Path
    work_directory: Path
    temp_directory: Path  # removed after each repeat
    shrink_factor: int

    def scale_count(self, full_count: int) -> int:
        return full_count // self.shrink_factor

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temp_directory))

    def get_interpreter(self, environment: str | None) -> Path:
        """Return the interpreter of the virtual environment `environment`, or the current one for None."""
        if environment is None:
            return Path(sys.executable)
        return ensure_environment(environment, self.work_directory / "environments")

    def run_script(
        self, environment: str | None, name: str, *arguments: object, directory: Path | None = None
    ) -> Measurement:
        """Measure the module `name` of scripts/, in `directory` or else in a new one."""
        command = [self.get_interpreter(environment), "-m", f"benchmarks.speed.scripts.{name}"]
        if name not in _warm_scripts:
            measure_command([*command, "--help"], self.create_directory())
            _warm_scripts.add(name)
        return measure_command([*command, *arguments], directory or self.create_directory())

    def run_cli(self, *arguments: object, directory: Path | None = None) -> Measurement:
        """Measure the orchestrator's CLI. Its output_dir is empty unless `directory` was used before."""
        command = [sys.executable, "-m", "orchestrator", *arguments]
        return measure_command(command, directory or self.create_directory(), (0, _OVER_BUDGET_STATUS))

    def generate_inputs(self, generator: str, *counts: int, environment: str | None = None) -> Path:
        """Return a directory with the output of generate.py, which is cached between runs."""
        arguments = [generator, *map(str, counts)]
        input_directory = self.work_directory / "inputs" / "-".join(arguments)
        if not input_directory.exists():
            command = [self.get_interpreter(environment), "-m", "benchmarks.speed.generate", *arguments]
            measure_command(command, partial_directory := self.create_directory())
            input_directory.parent.mkdir(exist_ok=True)
            partial_directory.rename(input_directory)
        return input_directory
