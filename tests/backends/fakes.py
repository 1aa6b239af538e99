"""Fake GPUs, and the registry entry that replaces TensorRT with fake_backend.FakeBackend.

The state is in files and environment variables, so step processes and cluster workers share it.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from orchestrator.backends import ENTRY_POINT_GROUP
from orchestrator.backends.descriptors import TensorRTDescriptor
from orchestrator.backends.protocol import GpuInfo
from orchestrator.backends.tensorrt.capabilities import TensorRTCapabilities
from orchestrator.storage.locks import lock_file
from orchestrator.storage.store import write_atomically

FAKE_CAPABILITIES = TensorRTCapabilities(
    version="10.0",
    calibrators=True,
    weak_typing=True,
    strong_typing=True,
    explicit_batch_flag=True,
    optimization_level=True,
    axes_as_inputs=True,
    int8_attention=True,
    float_zero_points=False,
    min_timing_iterations=False,
    tactic_sources=[],
)


def create_fake_gpu_environment(env, state_directory, gpus):
    """Return the variables to add to `env` so that a process, and its children, use the fakes.

    `gpus` is a host name and the model of each of its GPUs: "pci:A,A,B" defines pci0, pci1 and pci2.
    """
    site_directory = state_directory / "fake-site"
    dist_info = site_directory / "fake_backend-0.dist-info"
    dist_info.mkdir(parents=True, exist_ok=True)
    for name, text in {
        "METADATA": "Metadata-Version: 2.1\nName: fake-backend\nVersion: 0\n",
        "entry_points.txt": f"[{ENTRY_POINT_GROUP}]\ntensorrt = tests.backends.fakes:FakeDescriptor\n",
    }.items():
        write_atomically(dist_info / name, text.encode())  # another sweep may be reading it
    search_paths = [str(site_directory), str(Path(__file__).parents[2]), env.get("PYTHONPATH")]
    return {
        "FAKE_GPU_STATE_DIRECTORY": str(state_directory),
        "FAKE_GPUS": gpus,
        "PYTHONPATH": os.pathsep.join(filter(None, search_paths)),
    }


def format_fake_uuid(gpu_name):
    return f"GPU-{gpu_name}"


@dataclass(frozen=True)
class FakeGpus:
    """The GPUs as one process sees them. Implements GpuProbe.

    The file STATE-NAME in `state_directory` puts a GPU in a state: "broken" fails every call, "full" fails
    unless the caller holds the GPU's lock exclusively, and "dropped" removes it from enumeration.
    "unidentified" omits it from the list of UUIDs.
    """

    state_directory: Path
    models: dict[str, str]  # by GPU name
    visible_names: list[str]

    @classmethod
    def from_environment(cls):
        """Enumerate as CUDA does: indices skip dropped GPUs, and an invalid entry ends the visible list."""
        state_directory = Path(os.environ["FAKE_GPU_STATE_DIRECTORY"])
        host, _, model_list = os.environ["FAKE_GPUS"].partition(":")
        models = {f"{host}{index}": model for index, model in enumerate(model_list.split(","))}
        present_names = [name for name in models if not (state_directory / f"dropped-{name}").exists()]
        if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return cls(state_directory, models, present_names)
        names_by_id = {str(index): name for index, name in enumerate(present_names)}
        names_by_id |= {format_fake_uuid(name): name for name in present_names}
        valid_ids = takewhile(names_by_id.__contains__, map(str.strip, visible_devices.split(",")))
        return cls(state_directory, models, [names_by_id[device_id] for device_id in valid_ids])

    @property
    def current_name(self):
        return next(iter(self.visible_names), None)

    def set_state(self, state):
        (self.state_directory / f"{state}-{self.current_name}").touch()

    def has_state(self, state):
        return (self.state_directory / f"{state}-{self.current_name}").exists()

    def list_gpu_uuids(self):
        return [
            format_fake_uuid(name)
            for name in self.visible_names
            if not (self.state_directory / f"unidentified-{name}").exists()
        ]

    def describe_gpu(self):
        name = self.current_name
        if name is None or self.has_state("broken"):
            raise OSError("the GPU does not answer")
        if self.has_state("full") and not self._is_locked_exclusively():
            raise OSError("out of memory")
        return GpuInfo(
            lock_name=f"gpu-{name}",
            uuid=format_fake_uuid(name),
            visible_uuids=self.list_gpu_uuids(),
            hardware={"gpu": self.models[name], "compute_capability": "9.0", "cuda_driver": "12.4"},
            versions={"tensorrt": FAKE_CAPABILITIES.version, "pycuda": "0"},
            tensorrt=FAKE_CAPABILITIES,
            dla_core_count=0,
        )

    def _is_locked_exclusively(self):
        lock_path = self.state_directory / f"orchestrator-gpu-{self.current_name}.lock"
        with suppress(BlockingIOError), lock_file(lock_path, shared=True, wait_context=None):
            return False
        return True


class FakeDescriptor(TensorRTDescriptor):
    """TensorRT's declarations with a fake runtime."""

    def is_installed(self):
        return False  # so that backend=auto selects the CPU on every machine

    def diagnose_missing_runtime(self):
        return []

    def open_probe(self):
        return FakeGpus.from_environment()

    def open_backend(self, config, plugin_paths):
        from tests.backends.fake_backend import FakeBackend  # imports ONNX Runtime

        return FakeBackend(config.tensorrt, FakeGpus.from_environment().state_directory)
