"""Record an output_dir with a released version, as a fixture for every later version.

    python -m tests.compatibility.record RELEASED_PYTHON WORKING_DIRECTORY ARCHIVE.tar.xz

RELEASED_PYTHON has that release installed. WORKING_DIRECTORY must not exist, and its path is recorded in
the fixture. format-1.tar.xz was recorded with commit 5eceef6 and MLflow 3.1.4.
"""

import argparse
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.models import classifier, images

SETTINGS = [
    "model.path=net.onnx",
    "model.calib_data=calib.npz",
    "model.eval_data=eval.npz",
    "calib.algo=minmax,entropy2",
    "max_drop=100",
    "gates.enabled=true",
    "gates.latency_percent=100",
    "latency.seconds=0.02",
]
FIRST_SWEEP = ["-m", *SETTINGS, "backend=simulate,onnxruntime", "repair=always", "rank_layers=true"]
# Calibration samples at a fiftieth of the true scale clip nearly every activation.
REGRESSED_SWEEP = ["-m", *SETTINGS, "backend=simulate", "repair=never", "model.calib_data=scaled.npz"]


def write_inputs(directory):
    model, eval_inputs = classifier(), images(64, seed=2)
    labels = ReferenceEvaluator(model).run(None, {"x": eval_inputs})[0].argmax(axis=1)
    onnx.save(model, directory / "net.onnx")
    np.savez(directory / "calib.npz", x=images(32, seed=1))
    np.savez(directory / "scaled.npz", x=images(32, seed=1) / 50)
    np.savez(directory / "eval.npz", x=eval_inputs, labels=labels)


def filter_member(member):
    """Exclude report.html, which embeds 5 MB of Plotly and is never read back."""
    return None if member.name.endswith("report.html") else member


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("python", "directory", "archive"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    options.directory.mkdir(parents=True)
    write_inputs(options.directory)
    for arguments, expected_status in ((FIRST_SWEEP, 0), (REGRESSED_SWEEP, 3)):
        process = subprocess.run([options.python, "-m", "orchestrator", *arguments], cwd=options.directory)
        assert process.returncode == expected_status
    with tarfile.open(options.archive, "w:xz") as archive:
        archive.add(options.directory, ".", filter=filter_member)


if __name__ == "__main__":
    main()
