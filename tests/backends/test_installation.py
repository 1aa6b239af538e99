"""The messages for a GPU without a usable TensorRT, against a mock of the driver's three entry points."""

import subprocess
from importlib import util

import pytest

from orchestrator.backends.tensorrt import installation

MOCK_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = %d; return 0; }
int cuDriverGetVersion(int *version) { *version = %d; return 0; }
"""

pytestmark = pytest.mark.skipif(
    bool(util.find_spec("tensorrt")), reason="needs an environment without TensorRT"
)


def install_mock_driver(orchestrator, version, device_count=1):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", orchestrator.folder / "libcuda.so.1"]
    subprocess.run(command, input=MOCK_DRIVER % (device_count, version), text=True, check=True)
    orchestrator.env["LD_LIBRARY_PATH"] = str(orchestrator.folder)


def install_mock_wheel(orchestrator, cuda_major):
    """The command runs in this directory, which is therefore on its sys.path."""
    (orchestrator.folder / "tensorrt.py").touch()
    name = f"tensorrt_cu{cuda_major}_bindings"
    (metadata_directory := orchestrator.folder / f"{name}-11.4.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 11.4\n")


@pytest.mark.parametrize(
    ("driver_version", "expected"),
    [(11080, "upgrade it to 525"), (12040, '"tensorrt-cu12" extra'), (14000, '"tensorrt-cu13" extra')],
)
def test_auto_backend_names_the_fix_when_a_gpu_has_no_tensorrt(orchestrator, driver_version, expected):
    install_mock_driver(orchestrator, driver_version)
    output = orchestrator("--dry-run").output
    assert "has an NVIDIA GPU, but TensorRT cannot be imported" in output
    assert expected in output


@pytest.mark.parametrize(("device_count", "backend"), [(0, "auto"), (1, "onnxruntime")])
def test_no_notice_is_printed_without_a_gpu_or_for_a_cpu_backend(orchestrator, device_count, backend):
    install_mock_driver(orchestrator, 13000, device_count)
    assert "NVIDIA" not in orchestrator("--dry-run", f"backend={backend}").output


def test_sweep_is_refused_when_the_driver_is_older_than_the_wheel(orchestrator):
    install_mock_driver(orchestrator, 12080)
    install_mock_wheel(orchestrator, 13)
    output = orchestrator(status=2).output
    assert "built for CUDA 13, but the NVIDIA driver supports only CUDA 12" in output
    assert "driver to 580" in output
    assert '"tensorrt-cu12" extra' in output


def test_import_error_is_reported_when_the_driver_is_new_enough(orchestrator):
    install_mock_driver(orchestrator, 13000)
    install_mock_wheel(orchestrator, 12)
    output = orchestrator(status=2).output
    assert "No module named 'pycuda'" in output
    assert "Upgrade the driver" not in output


def test_install_advice_names_system_site_packages_on_a_jetson(monkeypatch, tmp_path):
    (release_file := tmp_path / "nv_tegra_release").touch()
    monkeypatch.setattr(installation, "_JETSON_RELEASE_FILE", release_file)
    assert "--system-site-packages" in installation.format_install_advice(12)
