"""Checks the TensorRT names that we use against NVIDIA's bindings for 10 and 11, but no behaviour."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.backends.tensorrt.capabilities import TensorRTCapabilities
from orchestrator.config.schema import CalibrationConfig, ModelConfig, TensorRTConfig, TrialConfig
from orchestrator.errors import ConfigError
from tests.conftest import REPOSITORY_ROOT

# Used only if the capabilities include calibrators, weak typing or the explicit batch flag.
REMOVED_IN_11 = (
    r"BuilderFlag\.(FP16|INT8|PREFER_PRECISION_CONSTRAINTS)|ILayer\.(precision|set_output_type)|IInt8\w+"
    r"|IBuilderConfig\.(int8_calibrator|set_calibration_profile|set_quantization_flag)|QuantizationFlag.*"
    r"|NetworkDefinitionCreationFlag\.EXPLICIT_BATCH"
)
REMOVED_IN_10 = "IBuilderConfig.min_timing_iterations"
DEFAULT_CONFIG = TrialConfig(ModelConfig("net.onnx"))
IMPLICIT_CONFIG = replace(DEFAULT_CONFIG, tensorrt=TensorRTConfig("implicit"))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The output of binding_names.py by major version. Stubs replace the libraries, which are not on PyPI."""
    bindings_root = os.environ.get("TENSORRT_BINDINGS")
    if not bindings_root:
        pytest.skip("TENSORRT_BINDINGS does not name a directory with the bindings in 10/ and 11/")
    reports, stub_directory = {}, tmp_path_factory.mktemp("stubs")
    for major_version in (10, 11):
        bindings_directory = Path(bindings_root) / str(major_version)
        undefined_symbols = subprocess.check_output(
            ["nm", "-D", "-u", bindings_directory / "tensorrt_bindings/tensorrt.so"], text=True
        )
        symbols = re.findall(r"U (\w*(?:_INTERNAL|PluginRegistry|NvOnnx|NvInfer)\w*)", undefined_symbols)
        source = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols)
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            stub_path = stub_directory / f"lib{name}.so.{major_version}"
            command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", stub_path]
            subprocess.run(command, input=source, text=True, check=True)
        env = os.environ | {
            "LD_LIBRARY_PATH": str(stub_directory),
            "PYTHONPATH": f"{REPOSITORY_ROOT}:{bindings_directory}",
        }
        command = [sys.executable, Path(__file__).with_name("binding_names.py"), "tensorrt_bindings"]
        reports[major_version] = json.loads(subprocess.check_output(command, env=env))
    return reports


def test_version_10_lacks_only_names_guarded_by_capabilities(reports):
    assert reports[10]["checked_count"] > 80
    assert reports[10]["missing"] == [REMOVED_IN_10]
    assert not any(report["capabilities"]["min_timing_iterations"] for report in reports.values())


def test_version_11_lacks_only_names_guarded_by_capabilities(reports):
    capabilities = TensorRTCapabilities(**reports[11]["capabilities"])
    assert not capabilities.calibrators
    assert not capabilities.weak_typing
    assert not capabilities.explicit_batch_flag
    assert [name for name in reports[11]["missing"] if not re.fullmatch(REMOVED_IN_11, name)] == [
        REMOVED_IN_10
    ]


@pytest.mark.parametrize(
    ("major_version", "config", "expected_fix"),
    [
        (11, replace(IMPLICIT_CONFIG, calib=CalibrationConfig(native=True)), "calib.native=false"),
        (11, IMPLICIT_CONFIG, "tensorrt.mode=explicit"),
        (
            11,
            replace(DEFAULT_CONFIG, tensorrt=TensorRTConfig(strongly_typed=False)),
            "Remove tensorrt.strongly_typed",
        ),
        (
            10,
            replace(DEFAULT_CONFIG, tensorrt=TensorRTConfig("implicit", strongly_typed=True)),
            "tensorrt.mode=explicit",
        ),
        (10, replace(DEFAULT_CONFIG, tensorrt=TensorRTConfig(dla_core=0)), "tensorrt.mode=implicit"),
    ],
)
def test_validation_names_fix_when_version_lacks_setting(reports, major_version, config, expected_fix):
    capabilities = TensorRTCapabilities(**reports[major_version]["capabilities"])
    capabilities.validate_config(DEFAULT_CONFIG, dla_core_count=0)
    with pytest.raises(ConfigError, match=expected_fix):
        capabilities.validate_config(config, dla_core_count=2)
