"""Diagnosis of a TensorRT installation. It needs neither TensorRT nor PyCUDA, which may be the problem."""

import ctypes
from importlib import metadata
from pathlib import Path

from orchestrator.errors import BackendError

_JETSON_RELEASE_FILE = Path("/etc/nv_tegra_release")
_MIN_DRIVER_BRANCH = {12: 525, 13: 580}  # by CUDA major version, from NVIDIA's minor version compatibility


def get_driver_cuda_major() -> int | None:
    """Return the newest CUDA major version that the driver supports, or None if no GPU is visible."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, device_count = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(device_count)) or not device_count.value:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def format_install_advice(driver_major: int | None) -> str:
    """Return how to install TensorRT on this machine, whose driver supports CUDA `driver_major`."""
    if _JETSON_RELEASE_FILE.exists():
        return (
            "On a Jetson, TensorRT comes with JetPack and a plain virtual environment hides it. Create the "
            "environment with /usr/bin/python3 -m venv --system-site-packages, and install pycuda."
        )
    if driver_major is None:
        return 'No NVIDIA GPU is visible: check nvidia-smi, and install the "tensorrt" extra.'
    if driver_major < min(_MIN_DRIVER_BRANCH):
        return (
            f"The driver supports only CUDA {driver_major}: upgrade it to {_MIN_DRIVER_BRANCH[12]} or later, "
            'then install the "tensorrt-cu12" extra.'
        )
    extra = f"tensorrt-cu{min(driver_major, max(_MIN_DRIVER_BRANCH))}"
    return f'The driver supports CUDA {driver_major}, so install the "{extra}" extra.'


def check_driver_version() -> None:
    """Raise BackendError if TensorRT's wheel is built for a newer CUDA than the driver supports.

    TensorRT itself imports without complaint in that case, and later fails with "error 35".
    """
    wheel_majors = [major for major in _MIN_DRIVER_BRANCH if _is_installed(f"tensorrt-cu{major}-bindings")]
    if not wheel_majors or (driver_major := get_driver_cuda_major()) is None:
        return
    if (wheel_major := max(wheel_majors)) > driver_major:
        packages = " ".join(f"tensorrt-cu{wheel_major}{suffix}" for suffix in ("", "-bindings", "-libs"))
        alternative = (
            f', or run: pip uninstall tensorrt {packages}, and install the "tensorrt-cu{driver_major}" extra'
            if driver_major in _MIN_DRIVER_BRANCH
            else ""
        )
        raise BackendError(
            f"the installed TensorRT is built for CUDA {wheel_major}, but the NVIDIA driver supports only "
            f"CUDA {driver_major}. Upgrade the driver to {_MIN_DRIVER_BRANCH[wheel_major]} or later"
            f"{alternative}."
        )


def _is_installed(distribution_name: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution_name))
