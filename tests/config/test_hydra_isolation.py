"""Composition must not read or modify the Hydra and OmegaConf state of the calling application."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from orchestrator.config.compose import compose_sweep
from orchestrator.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error")
IS_HYDRA_1_3 = hydra.__version__.startswith("1.3")
register_resolver = OmegaConf.register_new_resolver if IS_HYDRA_1_3 else OmegaConf.register_resolver


@dataclass
class ApplicationSchema:
    learning_rate: float = 0.1


@pytest.fixture(autouse=True)
def _restore_global_state(monkeypatch):
    monkeypatch.setattr(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)


@contextmanager
def initialize_application():
    """Set up the global state of a Hydra application whose schema is named like our root file."""
    ConfigStore.instance().store(name="config", node=ApplicationSchema)
    with hydra.initialize(None, job_name="application", **({"version_base": "1.3"} if IS_HYDRA_1_3 else {})):
        HydraConfig.instance().set_config(hydra.compose("config", return_hydra_config=True))
        register_resolver("demo", lambda name: f"application {name}")
        yield


def get_global_state():
    return GlobalHydra.instance().hydra, id(HydraConfig.instance().cfg), dict(BaseContainer._resolvers)


@pytest.mark.parametrize("override", ["model.name=${hydra:runtime.choices.model}", "model.name=${nothing}"])
def test_global_state_is_unchanged_after_success_or_error(override):
    state = get_global_state()
    with suppress(ConfigError):
        compose_sweep([override])
    assert get_global_state() == state
    with initialize_application():
        state = get_global_state()
        with suppress(ConfigError):
            compose_sweep([override])
        assert get_global_state() == state
        assert hydra.compose("config").learning_rate == 0.1


def test_result_is_independent_of_calling_application():
    overrides = ["model.name=${hydra:runtime.choices.model}-${python_version:major}"]
    expected = compose_sweep(overrides)
    assert expected.trials[0].model.name == f"digits-{sys.version_info.major}"
    with initialize_application():
        assert compose_sweep(overrides) == expected


def test_overrides_accept_omegaconf_containers_with_application_interpolations():
    with initialize_application():
        config = OmegaConf.create(
            {"sizes": [8, 16], "sweep": {"calib.size": "${sizes}", "model.name": "${demo:a}"}}
        )
        trials = compose_sweep(config.sweep).trials
    assert [(trial.calib.size, trial.model.name) for trial in trials] == [
        (8, "application a"),
        (16, "application a"),
    ]


def test_other_threads_keep_their_resolvers_during_composition():
    resolved_values = []

    def resolve_in_other_thread():
        config = OmegaConf.create({"value": "${hydra:job.name}, ${demo:a}"})
        thread = threading.Thread(target=lambda: resolved_values.append(config.value))
        thread.start()
        thread.join()
        return "name"

    with initialize_application():
        register_resolver("pause", resolve_in_other_thread)
        assert compose_sweep(["model.name=${pause:}"]).trials[0].model.name == "name"
    assert resolved_values == ["application, application a"]


def test_concurrent_compositions_use_their_own_config_directories(tmp_path):
    def compose_model_name(index):
        (directory := tmp_path / str(index) / "model").mkdir(parents=True)
        (directory / f"m{index}.yaml").write_text(
            "path: a\ncalib_data: b\nname: ${hydra:runtime.choices.model}"
        )
        return compose_sweep(["model=glob(*)"], config_dir=directory.parent).trials[0].model.name

    state = get_global_state()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compose_model_name, range(8))) == [f"m{index}" for index in range(8)]
    assert get_global_state() == state
