"""Find out what the machine that will do the work has."""

import platform
from contextlib import nullcontext
from importlib import metadata, util
from pathlib import Path

from orchestrator.backends.cpu import exact_weight_levels
from orchestrator.backends.tensorrt import installation
from orchestrator.errors import BackendError
from orchestrator.parallel import cores
from orchestrator.steps.job import Job
from orchestrator.steps.messages import Gpu, Machine
from orchestrator.steps.specs import Probe


def run(job: Job, spec: Probe) -> None:
    hardware = {"cpu": _processor(), "cores": str(cores())}
    versions = {"python": platform.python_version()}
    for package in ("numpy", "onnx", "onnxruntime", "PIL"):
        versions[package.replace("PIL", "pillow")] = __import__(package).__version__
    gpu, notices = None, []
    if "tensorrt" in spec.backends or ("auto" in spec.backends and util.find_spec("tensorrt")):
        installation.check_driver_version()
        try:
            from orchestrator.backends.tensorrt import cuda, library
        except (ImportError, OSError) as error:  # OSError: TensorRT's wheel loads its libraries with ctypes
            advice = installation.format_install_advice(installation.get_driver_cuda_major())
            raise BackendError(
                f"backend=tensorrt needs TensorRT, PyCUDA and NVIDIA's driver: {error}. {advice} "
                "To run on the CPU, use backend=onnxruntime or backend=simulate."
            ) from None
        job.share_gpu()
        try:
            with job.alone() if job.task.alone else nullcontext():
                hardware |= cuda.describe()
                with cuda.current():
                    device = "gpu-" + hardware.pop("pci")
                    gpu = Gpu(library.FEATURES, device, library.dla_cores(), cuda.count())
        except (BackendError, OSError):
            job.report.value = cuda.count()  # so that the sweep can try the others
            raise
        versions |= {"tensorrt": gpu.features.version, "pycuda": metadata.version("pycuda")}
    elif "auto" in spec.backends and (driver_major := installation.get_driver_cuda_major()):
        notices.append(
            "This machine has an NVIDIA GPU, but TensorRT cannot be imported, so backend=auto runs on the "
            f"CPU. {installation.format_install_advice(driver_major)}"
        )
    job.report.value = Machine(hardware, versions, exact_weight_levels(), gpu, notices)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in facts:
        return platform.machine()
    # Virtual machines give whole generations one name, so the model number tells them apart.
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
