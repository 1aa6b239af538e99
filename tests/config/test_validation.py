import sys

import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.errors import ConfigError


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.task=detection", r"model.detection.layout \(yolov5"),
        ("model.detection.layout=yolo8", "Did you mean yolov8"),
        ("model.detection.layout=ssd model.task=embedding", "conflict with model.task=embedding"),
        ("model.annotations=labels", "needs model.task=detection"),
        ("model.text.max_length=64", "model.text.tokenizer is not set"),
        ("model.text.tokenizer=t.json preprocess=unit", "Keep one"),
        ("preprocess.inputs.info=iminfo", "one of im_info"),
        ("preprocess.inputs=im_info", "inputs.NAME=VALUE"),
        ("model.metric=mine.Metric", r"model.metric._target_=MODULE"),
        ("model.reader._target_=nowhere_at_all.read", "no module nowhere_at_all"),
    ],
)
def test_invalid_task_settings_raise_config_error(line, message):
    with pytest.raises(ConfigError, match=message):
        compose_sweep(line.split())


@pytest.mark.parametrize(
    ("package", "setting", "extra"),
    [("pycocotools", "detection.layout=ssd", "detection"), ("tokenizers", "text.tokenizer=t.json", "text")],
)
def test_missing_optional_package_error_names_its_extra(monkeypatch, package, setting, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=f'Install the "{extra}" extra'):
        compose_sweep([f"model.{setting}"])


def test_sweep_of_calibration_data_requires_evaluation_data():
    with pytest.raises(ConfigError, match=r"Add model\.eval_data"):
        compose_sweep(["model.path=net.onnx", "model.calib_data=a,b"])
