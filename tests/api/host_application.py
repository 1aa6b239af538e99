"""Calls the whole API in the context that HOST_CONTEXT names, and prints the process state that changed."""

import argparse
import asyncio
import gc
import json
import logging
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

SETTINGS = {"backend": "simulate", "calib.size": 16, "model.eval_size": 16, "max_drop": 100}


def describe_logger(logger):
    handlers = [id(handler) for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
    return logger.level, logger.propagate, logger.disabled, handlers


def get_process_state():
    loggers = [logging.root, *map(logging.getLogger, ["application", "alembic", "mlflow", "urllib3"])]
    return {
        "signal handlers": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": dict(os.environ),
        "logging": (list(map(describe_logger, loggers)), logging.root.manager.disable, warnings.showwarning),
        "gc": (gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        "working directory": os.getcwd(),  # noqa: PTH109
        "CPU affinity": os.sched_getaffinity(0),
        "pixel limit": Image.MAX_IMAGE_PIXELS,
        "sys": (list(sys.path), sys.stdout, sys.stderr, sys.excepthook, threading.excepthook),
    }


def call_api(overrides=SETTINGS):
    import orchestrator

    model = orchestrator.load_config(overrides).trials[0].model
    assert orchestrator.plan_sweep(overrides).trials
    results = orchestrator.run_sweep(overrides)
    assert orchestrator.load_results(results.directory) == results
    assert results.exit_status == 0, [run.error for run in results.runs]
    assert results.id in results.mlflow.runs, "the sweep was not logged to MLflow"
    statistics = orchestrator.calibrate_model(model.path, model.calib_data, size=8)
    assert orchestrator.quantize_model(model.path, statistics).cache.scales


def print_changed_state(function, get_state=get_process_state):
    before = get_state()
    function()
    print(json.dumps({name: repr(value) for name, value in get_state().items() if value != before[name]}))


def call_api_in_threads():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call_api, [SETTINGS, SETTINGS | {"calib.algo": "mse"}]))


async def run_in_event_loop():
    """Like a notebook cell, which blocks the kernel's running loop."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
    print_changed_state(call_api)


def run_hydra_application():
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf.basecontainer import BaseContainer

    def get_state():
        hydra_state = GlobalHydra.instance().hydra, id(HydraConfig.get()), dict(BaseContainer._resolvers)
        return get_process_state() | {"hydra": hydra_state}

    ConfigStore.instance().store(name="config", node={"sweep": SETTINGS})
    options = {}
    if hydra.__version__.startswith("1.3"):
        options["version_base"] = "1.3"
        argparse.ArgumentParser._check_help = lambda *_: None  # Python 3.14 rejects Hydra 1.3's lazy help

    @hydra.main(config_path=None, config_name="config", **options)
    def run_task(config):
        print_changed_state(lambda: call_api(config.sweep), get_state)

    run_task()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger("application").addHandler(logging.StreamHandler())
    {
        "script": lambda: print_changed_state(call_api),
        "threads": lambda: print_changed_state(call_api_in_threads),
        "asyncio": lambda: asyncio.run(run_in_event_loop()),
        "hydra": run_hydra_application,
    }[os.environ["HOST_CONTEXT"]]()
