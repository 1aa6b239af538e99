"""Credentials must not appear in the output of a command that exits before any work."""

from contextlib import suppress

import pytest

from orchestrator.cli.main import main

URI = "https://robot7f3:hunter2xyz@127.0.0.1:1/?access=hunter2xyz"


@pytest.fixture
def capture_output(tmp_path, monkeypatch, capsys):
    """A function that runs a command, asserts that it printed no credentials, and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def run_and_check(*arguments):
        with suppress(SystemExit):
            main(list(arguments))
        text = "".join(capsys.readouterr())
        assert "robot7f3" not in text
        assert "hunter2xyz" not in text
        return text

    return run_and_check


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--cfg=job", f"mlflow.tracking_uri={URI}"], "https://***@127.0.0.1:1/?access=***"),
        (["--cfg=job", "mlflow.tracking_uri=robot7f3:hunter2xyz@127.0.0.1:1"], "error: mlflow.tracking_uri"),
        (["--cfg=job", f"mlflow.tracking_uri='{URI}"], "cannot read"),
        (["--cfg=job", "mlflow.tracking_uri='mysql://robot7f3:a hunter2xyz@127.0.0.1:1"], "cannot read"),
        (["--cfg=job", f"mlflow.tracking_url={URI}"], "error: "),
        (["--cfg=job", f"mlflow={URI}"], "error: "),
        (["--cfg=job", "mlflow.tracking_uri", URI], "error: "),
        (["--cfg=job", f"mlflow.tracking_uri={URI}", "calib.algo=banana"], "banana"),
        (["--cfg=job", f"--tracking-uri={URI}"], "unrecognized arguments"),
        (["log", f"--tracking-url={URI}"], "unrecognized arguments"),
        (["log", URI], "not a URI"),
    ],
)
def test_credentials_in_arguments_are_redacted(capture_output, arguments, expected):
    assert expected in capture_output(*arguments)


@pytest.mark.parametrize("value", [URI, f"'{URI}", f"[{URI}]", "${oc.env:SERVER}", f"{URI}: {{"])
def test_credentials_in_config_file_are_redacted(capture_output, tmp_path, monkeypatch, value):
    monkeypatch.setenv("SERVER", URI)
    (tmp_path / "config.yaml").write_text(
        f"defaults: [model: digits, _self_]\nmlflow:\n  tracking_uri: {value}\n"
    )
    text = capture_output("--config-dir=.", "--cfg=job")
    assert "***" in text or "tracking_uri: ${oc.env:SERVER}" in text or text.startswith("error: ")


def test_credentials_in_traceback_are_redacted(capture_output, monkeypatch):
    def raise_error(*_):
        raise ValueError(f"a bug about {URI}")

    monkeypatch.setattr("orchestrator.cli.sweep.run_sweep_command", raise_error)
    assert "ValueError: a bug about https://***@" in capture_output()


def test_path_with_at_sign_is_not_redacted(capture_output):
    assert "/me@corp/net@2x.onnx" in capture_output(
        "--cfg=job", "model.path=/me@corp/net@2x.onnx", "model.calib_data=a.npy"
    )
