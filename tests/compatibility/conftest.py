import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def released_output(orchestrator):
    """The output_dir of format 1, extracted with its inputs into the command's working directory."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(orchestrator.folder, filter="data")
    return orchestrator.output_dir
