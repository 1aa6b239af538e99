"""A step's log file, which receives the step's output only after secrets have been removed from it."""

import io
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from orchestrator.redaction import copy_redacted_lines

_TAIL_BYTES = 1 << 16


class StepLog:
    """Appends to `path` what a process writes to `output_file`.

    `output_file` has no name, so nothing unredacted remains after kill -9. Unlike a pipe, it does not block
    the step, with its device locks held, while the supervisor is stopped.
    """

    def __init__(self, path: Path) -> None:
        self._log_file = path.open("a+b", buffering=0)
        self.output_file = TemporaryFile(buffering=0)  # noqa: SIM115
        if self._log_file.tell():  # the step was rescheduled, and the log shows why
            self._log_file.write(b"\n== another attempt\n")
            self.output_file.write(path.read_bytes())
        self._attempt_offset = self._copied_offset = self.output_file.tell()
        self.tail = ""  # the end of this attempt's output, set by `close`

    def copy_new_output(self, *, include_partial_line: bool = False) -> None:
        """By default, copy whole lines only: a partial line may end in the middle of a secret."""
        output = self._read_output(self._copied_offset)
        if not include_partial_line:
            output = output[: output.rfind(b"\n") + 1]
        if output:
            self._copied_offset += len(output)
            copy_redacted_lines(io.BytesIO(output), self._log_file)

    def close(self) -> None:
        with self._log_file, self.output_file, suppress(OSError):
            self.copy_new_output(include_partial_line=True)
            tail_offset = max(self._attempt_offset, self._copied_offset - _TAIL_BYTES)
            self.tail = self._read_output(tail_offset).decode(errors="replace")

    def _read_output(self, offset: int) -> bytes:
        descriptor = self.output_file.fileno()  # pread leaves the position, which the step shares, unchanged
        return os.pread(descriptor, max(0, os.fstat(descriptor).st_size - offset), offset)
