import sys

import pytest

from orchestrator.config.plugins import instantiate_plugin, list_source_files
from orchestrator.errors import ConfigError

PLUGIN_SOURCE = """
from fractions import Fraction

def create_metric(scale, inner, source):
    return scale, inner, source

def raise_error():
    raise ValueError("invalid argument")
"""


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # instantiate_plugin extends it
    (tmp_path / "example_plugin.py").write_text(PLUGIN_SOURCE)
    yield tmp_path / "example_plugin.py"
    sys.modules.pop("example_plugin", None)


def test_source_files_include_package_and_imported_user_modules(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    sources = {
        "mine/a.py": "import json, numpy\ndef f():\n from helper import x",
        "mine/b.py": "",
        "helper.py": "import mine",
    }
    for name, text in (sources | {"unused.py": ""}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(list_source_files("mine")) == {tmp_path / name for name in sources}


@pytest.mark.filterwarnings("error")
def test_instantiate_plugin_resolves_nested_targets_without_warnings(plugin_path):
    inner = {"_target_": "example_plugin.Fraction", "numerator": 1, "denominator": 2}
    config = {"_target_": "example_plugin.create_metric", "scale": [1, 2], "inner": inner}
    actual = instantiate_plugin("model.metric", config, [plugin_path], source=plugin_path)
    assert actual == ([1, 2], 0.5, plugin_path)
    reader = instantiate_plugin("model.reader", config, [plugin_path], _partial_=True)
    assert reader(source=plugin_path) == actual


def test_instantiate_plugin_error_names_setting_target_and_cause(plugin_path):
    with pytest.raises(
        ConfigError, match=r"model.metric: example_plugin.raise_error failed: invalid argument"
    ):
        instantiate_plugin("model.metric", {"_target_": "example_plugin.raise_error"}, [plugin_path])
