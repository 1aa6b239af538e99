import os
import subprocess
import sys
from dataclasses import replace
from typing import get_args, get_type_hints

import msgspec
import pytest

from orchestrator.backends import AUTO_BACKEND, get_backend, list_backends, requires_gpu, resolve_trial_config
from orchestrator.backends.protocol import GpuInfo
from orchestrator.config.schema import CalibrationConfig, ModelConfig, TensorRTConfig, TrialConfig
from orchestrator.errors import ConfigError
from orchestrator.steps.messages import SystemInfo
from orchestrator.storage.hashing import compute_digest
from tests.backends.fakes import FAKE_CAPABILITIES, create_fake_gpu_environment

CONFIG = TrialConfig(ModelConfig("net.onnx"))
GPU = GpuInfo(
    lock_name="gpu-0000:01:00.0",
    uuid="GPU-0",
    visible_uuids=["GPU-0"],
    hardware={"gpu": "H100", "compute_capability": "9.0", "cuda_driver": "12.4"},
    versions={"tensorrt": "10.0"},
    tensorrt=FAKE_CAPABILITIES,
    dla_core_count=0,
)
CPU_SYSTEM = SystemInfo({"cpu": "Zen"}, {"onnxruntime": "1.20"}, 63, None)
GPU_SYSTEM = SystemInfo(CPU_SYSTEM.hardware | GPU.hardware, CPU_SYSTEM.versions | GPU.versions, 63, GPU)


def run_python(code, env=None):
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()


def test_registry_has_every_backend_in_config_schema():
    names = {AUTO_BACKEND, *(backend.name for backend in list_backends())}
    assert names == set(get_args(get_type_hints(TrialConfig)["backend"]))
    assert [name for name in names if requires_gpu([name])] == ["tensorrt"]


def test_reading_registry_imports_no_runtime():
    code = (
        "import sys; from orchestrator.backends import list_backends; list_backends(); "
        "print(sorted({'onnx', 'onnxruntime', 'tensorrt', 'pycuda'} & set(sys.modules)))"
    )
    assert run_python(code) == "[]"


@pytest.mark.parametrize(
    ("name", "expected_digest", "expected_device"),
    [
        ("tensorrt", "8c763fc5b7000da7d19f95787c3ff86d", "H100, CUDA driver 12.4"),
        ("onnxruntime", "2e153c39b332f42a129d0dcc26467b1f", "Zen"),
        ("simulate", "9c01e14a4baa1213a8b5c21d8ed2972b", ""),
    ],
)
def test_hashed_values_match_release_0_1(name, expected_digest, expected_device):
    assert compute_digest(get_backend(name).create_config(CONFIG, GPU_SYSTEM)) == expected_digest
    assert get_backend(name).describe_device(GPU_SYSTEM) == expected_device


def test_float_config_keeps_only_tactic_sources():
    config = replace(CONFIG, tensorrt=TensorRTConfig("implicit", workspace_mb=64, tactic_sources=["cudnn"]))
    float_config = get_backend("tensorrt").create_float_config(config, GPU_SYSTEM)
    assert float_config.tensorrt == TensorRTConfig(tactic_sources=["cudnn"])


@pytest.mark.parametrize(
    ("system", "expected"), [(CPU_SYSTEM, ("onnxruntime", "8.5.3")), (GPU_SYSTEM, ("tensorrt", "10.0"))]
)
def test_auto_backend_and_cache_version_are_resolved_from_system(system, expected):
    config = resolve_trial_config(CONFIG, system)
    assert (config.backend, config.calib.cache_version) == expected


def test_native_calibration_selects_implicit_mode_and_requires_tensorrt():
    config = replace(CONFIG, calib=CalibrationConfig(native=True))
    assert resolve_trial_config(config, GPU_SYSTEM).tensorrt.mode == "implicit"
    with pytest.raises(ConfigError, match="needs backend=tensorrt, not onnxruntime"):
        resolve_trial_config(config, CPU_SYSTEM)


def test_int8_attention_is_unsupported_only_in_explicit_mode_of_tensorrt_8():
    gpu = replace(GPU, tensorrt=replace(FAKE_CAPABILITIES, int8_attention=False))
    tensorrt_8_system = SystemInfo(GPU_SYSTEM.hardware, GPU_SYSTEM.versions, 63, gpu)
    implicit_config, tensorrt = replace(CONFIG, tensorrt=TensorRTConfig("implicit")), get_backend("tensorrt")
    assert not tensorrt.supports_int8_attention(CONFIG, tensorrt_8_system)
    assert tensorrt.supports_int8_attention(implicit_config, tensorrt_8_system)
    assert tensorrt.supports_int8_attention(CONFIG, GPU_SYSTEM)
    assert get_backend("simulate").supports_int8_attention(CONFIG, tensorrt_8_system)


@pytest.mark.parametrize(
    ("visible_devices", "expected_uuids"),
    [(None, ["GPU-pci1", "GPU-pci2"]), ("1", ["GPU-pci2"]), ("GPU-pci2,GPU-pci0,GPU-pci1", ["GPU-pci2"])],
)
def test_entry_point_replaces_built_in_backend_in_subprocess(tmp_path, visible_devices, expected_uuids):
    env = os.environ | create_fake_gpu_environment(os.environ, tmp_path, "pci:A,A,A")
    env.pop("CUDA_VISIBLE_DEVICES", None)
    if visible_devices:
        env["CUDA_VISIBLE_DEVICES"] = visible_devices
    (tmp_path / "dropped-pci0").touch()
    code = (
        "import msgspec; from orchestrator.backends import open_gpu_probe; "
        "print(msgspec.json.encode(open_gpu_probe(required=True).describe_gpu()).decode())"
    )
    gpu = msgspec.json.decode(run_python(code, env), type=GpuInfo)
    assert (gpu.uuid, gpu.visible_uuids) == (expected_uuids[0], expected_uuids)
