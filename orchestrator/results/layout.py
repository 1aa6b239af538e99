"""The layout of output_dir, and lookup of the sweeps in it."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime, timezone
from pathlib import Path

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.results.schema import SweepResults
from orchestrator.storage.files import replace_atomically
from orchestrator.storage.locks import DEFAULT_WAIT_POLICY, WaitPolicy, lock_file
from orchestrator.storage.store import Store

# A running sweep holds this file's lock. The file is deleted once all of the sweep's runs are in MLflow.
UNLOGGED_MARKER = ".unlogged"
_SWEEP_ID_PATTERN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")


class OutputLayout:
    """The paths under the output directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.store = Store(root / "store")
        self.sweeps_directory = root / "sweeps"
        self.latest_link = root / "latest"

    @contextmanager
    def lock_sweep(
        self, sweep_directory: Path, *, blocking: bool = False, policy: WaitPolicy = DEFAULT_WAIT_POLICY
    ) -> Iterator[None]:
        """Become the only writer of `sweep_directory`, which is created and marked as unlogged.

        Unless `blocking`, raises BlockingIOError if the lock is held.
        """
        sweep_directory.mkdir(parents=True, exist_ok=True)
        with lock_file(
            sweep_directory / UNLOGGED_MARKER,
            wait_context=nullcontext if blocking else None,
            description=f"the lock on sweep {sweep_directory.name}",
            policy=policy,
        ):
            yield

    def list_unlogged_sweeps(self) -> list[Path]:
        markers = self.sweeps_directory.glob(f"*/{UNLOGGED_MARKER}")
        return sorted(marker.parent for marker in markers if _is_sweep_directory(marker.parent))

    def find_latest_sweep(self) -> Path | None:
        """Return the sweep that `latest` links to, or None if there is no such link."""
        return (
            self.latest_link.resolve() if self._is_latest_link_ours() and self.latest_link.exists() else None
        )

    def check_latest_link(self) -> None:
        """Raise ConfigError if `latest` exists and no sweep created it, so that it must not be replaced."""
        link = self.latest_link
        if os.path.lexists(link) and not self._is_latest_link_ours():
            file_type = "a directory" if link.is_dir() else "a file"
            actual = f"a link to {link.readlink()}" if link.is_symlink() else file_type
            raise ConfigError(
                f"{link}: expected a link to the latest sweep, got {actual}. "
                "Move it, or set another output_dir."
            )

    def set_latest_sweep(self, sweep_directory: Path) -> None:
        """Point the `latest` link to `sweep_directory` atomically."""
        self.check_latest_link()
        with replace_atomically(self.latest_link) as partial_link:
            partial_link.symlink_to(sweep_directory.relative_to(self.root))

    def _is_latest_link_ours(self) -> bool:
        if not self.latest_link.is_symlink():
            return False
        target = self.root / self.latest_link.readlink()
        return target.parent == self.sweeps_directory and _is_sweep_directory(target)


def _is_sweep_directory(path: Path) -> bool:
    """Return whether `path`, which may have been removed, is named like a sweep or has a sweep's results."""
    if _SWEEP_ID_PATTERN.fullmatch(path.name):
        return True
    with suppress(OrchestratorError, OSError):
        return SweepResults.load(path).id == path.name
    return False


def generate_sweep_id() -> str:
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def is_sweep_logged(sweep_directory: Path) -> bool:
    return not (sweep_directory / UNLOGGED_MARKER).exists()


def load_sweep(path: Path) -> SweepResults:
    """Load the sweep in the directory `path`, or the latest sweep if `path` is an output directory."""
    path = path.expanduser()
    return SweepResults.load(OutputLayout(path).find_latest_sweep() or path.resolve())


def open_sweep(path: Path) -> tuple[OutputLayout, SweepResults]:
    """Return `load_sweep(path)` with its output directory. Raises ConfigError if it is not in one."""
    results = load_sweep(path)
    layout = OutputLayout(results.directory.parent.parent)
    if results.directory.parent != layout.sweeps_directory:
        raise ConfigError(
            f"{results.directory} is not in the sweeps directory of an output_dir. Move it there."
        )
    return layout, results
