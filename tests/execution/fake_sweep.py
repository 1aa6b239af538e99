"""Runs fake steps on fake GPUs through a real executor."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec

from orchestrator.config.compose import compose_sweep
from orchestrator.execution.factory import create_executor
from orchestrator.steps.messages import StepRequest
from orchestrator.steps.specs import ContentDigest, IndexSpec, StepResources
from orchestrator.storage.locks import CPU, GPU
from orchestrator.storage.store import Store
from tests.backends.fakes import create_fake_gpu_environment


def create_fake_step_environment(env, state_directory, gpus):
    """Return the variables of create_fake_gpu_environment, with the fake step on PYTHONPATH."""
    variables = create_fake_gpu_environment(env, state_directory, gpus)
    hook_directory = Path(__file__).with_name("fake_step")
    return variables | {"PYTHONPATH": os.pathsep.join([str(hook_directory), variables["PYTHONPATH"]])}


def run_fake_sweep(directory, rounds, config):
    """Run the steps named in each of `rounds` concurrently. Keywords in a name select its behavior."""
    store, notices, statuses = Store(directory / "store"), [], {}

    def create_request(name):
        label, spec = f"fake {name}", IndexSpec(ContentDigest(""))
        resources = StepResources.from_backend("onnxruntime" if "times the CPU" in name else "tensorrt")
        devices = [CPU] if "CPU" in name else [GPU, CPU]
        log_path = str(directory / f"{label}.log")
        properties = system.get_required_properties(resources)
        return StepRequest(
            label,
            spec.kind,
            [spec],
            {},
            devices,
            str(store.root),
            log_path,
            60,
            required_properties=properties,
        )

    with closing(create_executor(config, store, notices.append)) as executor:
        system, hardware = executor.probe_system(["tensorrt"], store, 60)
        for names in rounds:
            futures = {name: executor.submit_step(create_request(name), lambda _: None) for name in names}
            statuses |= {name: future.result() for name, future in futures.items()}
    return msgspec.to_builtins({"hardware": hardware, "notices": notices, "statuses": statuses})


def capture_process_state():
    """Return the environment, the Python signal handlers, and whether any handler catches SIGTERM."""
    caught = next(line for line in Path("/proc/self/status").read_text().splitlines() if "SigCgt" in line)
    is_sigterm_caught = int(caught.split()[1], 16) >> (signal.SIGTERM - 1) & 1
    return (
        dict(os.environ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        is_sigterm_caught,
    )


def main(rounds, thread, *overrides):
    """Print the sweep as JSON. `thread` is "main" or "worker"."""
    arguments = (Path(), json.loads(rounds), compose_sweep(list(overrides)))
    initial_state = capture_process_state()
    with ThreadPoolExecutor(1) as pool:
        sweep = (
            run_fake_sweep(*arguments)
            if thread == "main"
            else pool.submit(run_fake_sweep, *arguments).result()
        )
    print(json.dumps(sweep | {"is_process_state_unchanged": capture_process_state() == initial_state}))


if __name__ == "__main__":
    main(*sys.argv[1:])
