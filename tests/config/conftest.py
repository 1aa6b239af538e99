import shlex
from textwrap import dedent

import pytest

from orchestrator.config.compose import compose_sweep


@pytest.fixture
def compose_config(tmp_path, monkeypatch):
    """A function that writes `files` into a config directory, and composes the command line `line`."""
    monkeypatch.chdir(tmp_path)

    def compose_line(line="", files=None, **options):
        directory = tmp_path / "my conf, é"
        for name, text in (files or {}).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return compose_sweep(shlex.split(line), config_dir=directory if files else None, **options)

    return compose_line


@pytest.fixture
def compose_trials(compose_config):
    """Like `compose_config`, but the function returns only the trials."""
    return lambda *arguments, **options: compose_config(*arguments, **options).trials
