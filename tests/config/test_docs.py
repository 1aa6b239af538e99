import re

import pytest
import yaml

from orchestrator.config.compose import compose_sweep
from orchestrator.config.schema import (
    ConversionConfig,
    DetectionConfig,
    ModelConfig,
    PreprocessConfig,
    RegressionConfig,
    TableConfig,
    TokenizerConfig,
)
from orchestrator.config.settings import get_default_settings
from tests.conftest import REPOSITORY_ROOT

CONFIGURATION_PAGE = (REPOSITORY_ROOT / "docs/configuration.md").read_text(encoding="utf-8")


def test_docs_list_every_setting_with_its_default():
    pages = [
        CONFIGURATION_PAGE,
        *(page.read_text(encoding="utf-8") for page in REPOSITORY_ROOT.glob("docs/clusters.md")),
    ]
    tables = "\n".join(page.partition("## Settings")[2] for page in pages)
    rows = re.findall(r"^\| `([\w.]+)` \| `?(.*?)`? \|", tables, re.MULTILINE)
    model = ModelConfig(
        "required",
        preprocess=PreprocessConfig(),
        text=TokenizerConfig(),
        detection=DetectionConfig(),
        convert=ConversionConfig(),
        table=TableConfig(),
        regression=RegressionConfig(),
    )
    defaults = get_default_settings(model) | {"model.shapes": {}, "model.preprocess.inputs": {}}
    assert {key: yaml.safe_load(default) for key, default in rows} == defaults


def test_example_files_of_configuration_page_compose(tmp_path):
    for name, text in re.findall(r"```yaml\n# my_conf/(\S+)\n(.*?)```", CONFIGURATION_PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    trials = compose_sweep(["+sweep=weekly"], multirun=False, config_dir=tmp_path).trials
    assert len(trials) == 24
    preprocess = trials[0].model.preprocess
    assert (preprocess.resize, preprocess.interpolation) == ("crop", "bicubic")


def test_example_files_of_tasks_page_compose(tmp_path, monkeypatch):
    pytest.importorskip("pycocotools")
    pytest.importorskip("tokenizers")
    (tmp_path / "model").mkdir()
    (tmp_path / "mine.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    page = (REPOSITORY_ROOT / "docs/tasks.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"```yaml\n# my_conf/(\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    trials = compose_sweep(["model=glob(*)"], config_dir=tmp_path).trials
    models = {trial.model.name: trial.model for trial in trials}
    assert models.keys() == {"yolo", "roads", "sentiment", "speech", "ner", "upscale", "asr"}
    assert (models["yolo"].is_detector, models["speech"].reader["rate"]) == (True, 16000)
