"""The checks that run before any step does on a cluster."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from importlib import util
from types import SimpleNamespace

import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.errors import ConfigError
from orchestrator.execution.factory import create_executor
from orchestrator.execution.node import SWEEP_LOCK_FILE, RemoteStepRequest, run_step_on_node
from orchestrator.steps.messages import InputLocation, StepRequest
from orchestrator.storage.locks import lock_file
from orchestrator.storage.store import Store
from tests.conftest import REPOSITORY_ROOT


def run_on_node(directory, shared_directory=None, **request_fields):
    step = StepRequest("label", "index", [], {}, [], str(directory), str(directory / "log"), 60)
    request = RemoteStepRequest(
        replace(step, **request_fields), shared_directory or directory, directory / "status"
    )
    return run_step_on_node(request, "node")


def test_node_is_rejected_when_output_dir_is_not_shared(tmp_path):
    assert "output_dir must be shared" in run_on_node(tmp_path, tmp_path / "absent").cause


def test_node_is_rejected_when_it_does_not_see_the_sweeps_lock(tmp_path):
    (tmp_path / SWEEP_LOCK_FILE).touch()
    assert "needs flock across hosts" in run_on_node(tmp_path).cause


def test_node_is_rejected_when_library_versions_differ(tmp_path):
    with lock_file(tmp_path / SWEEP_LOCK_FILE):
        rejection = run_on_node(tmp_path, required_properties={"onnx": "0.1"})
    assert "does not match the sweep's environment: expected onnx=0.1, got 1." in rejection.cause


def test_step_error_names_input_that_node_cannot_access(tmp_path):
    inputs = {"digest": InputLocation(str(tmp_path / "net.onnx"), [], "")}
    with lock_file(tmp_path / SWEEP_LOCK_FILE):
        assert "net.onnx too, at the same path" in run_on_node(tmp_path, inputs=inputs).error


@pytest.mark.parametrize("name", ["ray", "slurm"])
def test_create_executor_names_the_missing_extra(name, tmp_path, monkeypatch):
    config = compose_sweep([f"executor={name}"])
    monkeypatch.setattr(util, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=f'Install the "{name}" extra'):
        create_executor(config, Store(tmp_path), print)


def test_slurm_executor_requires_slurm_commands(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="login node"):
        create_executor(compose_sweep(["executor=slurm"]), Store(tmp_path), print)


def test_importing_slurm_executor_does_not_close_callers_log_handlers(tmp_path):
    pytest.importorskip("submitit")
    script = """if True:
        import contextlib, logging
        from orchestrator.config.schema import SweepConfig
        from orchestrator.errors import ConfigError
        from orchestrator.execution.factory import create_executor
        logging.basicConfig(filename="caller.log", filemode="w")
        with contextlib.suppress(ConfigError):  # Slurm is not on PATH
            create_executor(SweepConfig(executor="slurm"), None, print)
        logging.error("still open")
    """
    env = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(REPOSITORY_ROOT)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    assert "still open" in (tmp_path / "caller.log").read_text()


def test_ray_executor_raises_and_restores_environment_when_address_has_no_cluster(tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as closed_port:  # bound, but not listening
        closed_port.bind(("127.0.0.1", 0))
        config = compose_sweep(["executor=ray", f"cluster.address=127.0.0.1:{closed_port.getsockname()[1]}"])
        environment = dict(os.environ)
        with pytest.raises(ConfigError, match="found no cluster"):
            create_executor(config, Store(tmp_path), print)
    assert os.environ == environment


@pytest.fixture
def connect_fake_ray(tmp_path, monkeypatch):
    """A function that returns what a mock of ray.init saw, and the error. The mock reports a mismatch."""
    module = pytest.importorskip("orchestrator.execution.ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)

    def connect(*overrides):
        call = SimpleNamespace(address=None)

        def init(address, **_):
            call.address, call.environment_address = address, os.environ.get("RAY_ADDRESS")
            call.uploads_directory = module.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
            raise RuntimeError("Version mismatch: The cluster was started with:\n    Ray: 2.9.0\n")

        monkeypatch.setattr(module.ray, "init", init)
        environment = dict(os.environ)
        with pytest.raises(ConfigError) as raised:
            create_executor(compose_sweep(["executor=ray", *overrides]), Store(tmp_path), print)
        assert os.environ == environment
        return call, str(raised.value)

    return connect


def test_ray_version_mismatch_is_a_config_error(connect_fake_ray):
    assert "Version mismatch: The cluster was started with: Ray: 2.9.0" in connect_fake_ray()[1]


def test_ray_does_not_upload_working_directory_under_uv_run(connect_fake_ray):
    assert not connect_fake_ray()[0].uploads_directory
    assert sys.modules["ray._private.ray_constants"].RAY_ENABLE_UV_RUN_RUNTIME_ENV


def test_ray_client_address_is_passed_to_ray(connect_fake_ray):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"ray://127.0.0.1:{server.getsockname()[1]}"
        assert connect_fake_ray(f"cluster.address={address}")[0].address == address


def test_dashboard_url_is_ignored_in_environment_and_rejected_in_setting(connect_fake_ray, monkeypatch):
    with socket.socket() as closed_port:  # bound, but not listening
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        assert "got the URL of a dashboard" in connect_fake_ray(f"cluster.address={url}")[1]
        monkeypatch.setenv("RAY_ADDRESS", url)
        call, _ = connect_fake_ray()
    assert (call.address, call.environment_address) == ("auto", None)


def test_ray_executor_raises_when_process_is_already_connected(tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))
    with pytest.raises(ConfigError, match="already connected"):
        create_executor(compose_sweep(["executor=ray"]), Store(tmp_path), print)


@pytest.mark.parametrize(
    "argument", ["hydra/launcher=ray", "hydra/sweeper=optuna", "+hydra.launcher.n_jobs=2"]
)
def test_hydra_launcher_or_sweeper_override_error_suggests_executor(argument):
    with pytest.raises(ConfigError, match="executor="):
        compose_sweep([argument], multirun=False)


@pytest.mark.parametrize("choice", ["launcher: submitit_slurm", "sweeper: optuna"])
def test_hydra_launcher_or_sweeper_in_defaults_list_error_suggests_executor(choice, tmp_path):
    (tmp_path / "custom.yaml").write_text(f"defaults:\n  - config\n  - override hydra/{choice}\n")
    with pytest.raises(ConfigError, match="executor="):
        compose_sweep([], multirun=False, config_dir=tmp_path, config_name="custom")


def test_installed_hydra_launcher_in_defaults_list_error_suggests_executor(tmp_path):
    (tmp_path / "hydra/launcher").mkdir(parents=True)
    (tmp_path / "hydra/launcher/pool.yaml").write_text("_target_: pool.Launcher\n")
    (tmp_path / "config.yaml").write_text("defaults:\n  - model: digits\n  - override hydra/launcher: pool\n")
    with pytest.raises(ConfigError, match="executor="):
        compose_sweep([], multirun=True, config_dir=tmp_path)
