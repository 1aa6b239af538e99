"""A sweep with a secret in every setting that takes free text writes and prints none of them."""

import shlex
import shutil

import pytest
import yaml
from msgspec import inspect as types

from orchestrator.config.compose import compose_sweep
from orchestrator.config.groups import PACKAGE_DIRECTORY
from orchestrator.config.serialization import PROGRAM, format_command, format_yaml
from orchestrator.config.settings import SETTING_TYPES, STRING_LIST_KEYS, has_type
from orchestrator.redaction import use_secrets

MARKER = "tulip4821"  # every planted secret contains it
ENVIRONMENT = {
    "TOKEN": f"{MARKER}-token",
    "HEADER_VALUE": f"{MARKER}-header\r",
    "DIRECTORY_SECRET": f"{MARKER}-directory",
    "UNREFERENCED_PASSWORD": f"{MARKER}-unreferenced",
}
TOKEN, DIRECTORY = "${oc.env:TOKEN}", "${oc.env:DIRECTORY_SECRET}"
PLUGIN_SOURCE = """
import os
import numpy as np

def leak(arguments):
    assert arguments["token"] == os.environ["TOKEN"] and "***" not in arguments["database"]
    print(arguments, os.environ["UNREFERENCED_PASSWORD"])
    os.write(2, arguments["header"].encode())

def read_samples(path, **arguments):
    leak(arguments)
    with np.load(path) as arrays:
        images = next(array for array in arrays.values() if array.ndim > 1)
    yield from ({"input": image} for image in images[:24])

class Metric:
    def __init__(self, fails, **arguments):
        leak(arguments)
        self.error = fails and RuntimeError(f"cannot connect with {arguments}")

    def update(self, outputs, reference, label):
        if self.error:
            raise self.error

    def compute(self):
        return 100.0
"""


@pytest.fixture(scope="module")
def sweep(shared_cli):
    """Two trials, of which the second fails in its plug-in."""
    directory = shared_cli.directory / ENVIRONMENT["DIRECTORY_SECRET"]
    shutil.copytree(PACKAGE_DIRECTORY / "demo", directory)
    shutil.copyfile(directory / "digits-eval.npz", directory / f"{ENVIRONMENT['TOKEN']}.npz")
    (shared_cli.directory / "leaky.py").write_text(PLUGIN_SOURCE)
    shared_cli.env |= ENVIRONMENT
    plugin_arguments = {
        "token": TOKEN,
        "header": "${oc.env:HEADER_VALUE}",
        "database": "postgresql://reader:${password}@db/samples",
        "password": f"{MARKER}-literal",
    }
    settings = {
        "password": f"{MARKER}-variable",
        "model.path": f"{DIRECTORY}/digits.onnx",
        "model.calib_data": f"{DIRECTORY}/{TOKEN}.npz",
        "model.name": f"net-{TOKEN}",
        "model.reader._target_": "leaky.read_samples",
        "model.metric._target_": "leaky.Metric",
        "model.metric.fails": "false,true",
        **{
            f"model.{name}.{key}": value
            for name in ("reader", "metric")
            for key, value in plugin_arguments.items()
        },
        **{f"cluster.{name}": TOKEN for name in ("gpu_type", "partition", "account", "qos", "constraint")},
        "cluster.address": f"ray://{MARKER}-user@head:10001",
        "mlflow.experiment": f"nightly-{TOKEN}",
    }
    arguments = [f"{key}={value}" for key, value in settings.items()]
    return shared_cli.run_command(
        "-m",
        "backend=simulate",
        "repair=never",
        "max_drop=100",
        "min_agreement=0",
        *arguments,
        expected_status=1,
    )


def test_no_secret_is_printed_or_written(sweep, shared_cli):
    assert [trial["status"] for trial in sweep.trials] == ["ok", "failed"]
    assert "cannot connect with" in sweep.trials[1]["error"]
    assert MARKER not in sweep.output
    paths = [*sweep.output_dir.rglob("*"), *(shared_cli.directory / "tmp").rglob("*")]
    assert {"mlflow.db", "report.html", "log.txt"} <= {path.name for path in paths}
    assert not [
        path
        for path in paths
        if MARKER in str(path) or (path.is_file() and MARKER.encode() in path.read_bytes())
    ]


def test_saved_command_and_config_repeat_the_trial(sweep, shared_cli):
    trial = sweep.trials[0]
    assert trial["params"]["model.reader.token"] == TOKEN
    assert trial["params"]["model.reader.database"] == "postgresql://***@db/samples"
    literals = [
        f"model.{name}.{argument}"
        for name in ("reader", "metric")
        for argument in (
            f"database=postgresql://reader:{MARKER}-variable@db/samples",
            f"password={MARKER}-literal",
        )
    ]
    config_directory = (sweep.sweep_directory / trial["artifacts"]["config"]).parent
    for arguments in (
        shlex.split(trial["command"].removeprefix(PROGRAM)),
        ["--config-dir", config_directory],
    ):
        output = shared_cli.run_command(*arguments, *literals, "--dry-run").output
        assert "0 processes would start" in output


def test_every_text_setting_is_saved_without_its_secret(monkeypatch):
    """Most of these settings cannot be combined in a sweep that runs, so validation is skipped."""
    monkeypatch.setenv("TOKEN", ENVIRONMENT["TOKEN"])
    monkeypatch.setattr("orchestrator.config.compose.validate_sweep", lambda _: None)
    keys = {key for key in SETTING_TYPES if has_type(key, types.StrType) or key in STRING_LIST_KEYS}
    keys -= {"output_dir", "calib.cache_version", "tensorrt.tactic_sources"}  # these reject such a value
    keys |= {"model.preprocess.inputs.mask", "model.reader.a", "model.decoder.b", "model.metric.c"}
    config = compose_sweep([f"{key}={TOKEN}.npy" for key in sorted(keys)])
    with use_secrets(config.secrets):
        config_text, command = format_yaml(config.trials[0], config), format_command(config.trials[0])
    assert MARKER not in config_text + command
    assert str(yaml.safe_load(config_text)).count(TOKEN) == len(keys)
