"""Running steps as tasks on an existing Ray cluster."""

import logging
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import exceptions
from ray._private import ray_constants

from orchestrator.config.schema import SweepConfig
from orchestrator.errors import BackendError, ConfigError
from orchestrator.execution.base import MessageCallback
from orchestrator.execution.node import JobResult, NodeRejection, RemoteStepRequest, run_step_on_node
from orchestrator.execution.remote import (
    CANCEL_TIMEOUT_SECONDS,
    QUEUE_TIMEOUT_SECONDS,
    NodeLostError,
    RemoteExecutor,
)
from orchestrator.redaction import extract_secrets, redact_error
from orchestrator.storage.store import Store

_FEASIBILITY_POLL_SECONDS = 5.0
_NODE_RETURN_TIMEOUT_SECONDS = 60.0  # for the last node that could run a step to rejoin
_UV_SETTING = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_HTTP_PREFIXES = ("http://", "https://")
_NODE_LOSS_ERRORS = (
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,  # the supervisor crashed; a step's own crash is an ordinary result
    exceptions.ObjectLostError,
    exceptions.LocalRayletDiedError,
)


def _create_task_function() -> Callable[..., object]:
    # Ray pickles a nested function by value, so a node that cannot import this package still reports its id.
    def run_task(payload: bytes, secret_environment: dict[str, str] | None = None) -> object:
        node = ray.get_runtime_context().get_node_id()
        try:
            from orchestrator.redaction import restore_secrets

            function, request = pickle.loads(restore_secrets(payload, secret_environment or {}))
        except Exception as error:
            return node, f"it cannot load the orchestrator ({type(error).__name__}: {error})"
        return function(request, node)

    return run_task


@contextmanager
def _translate_ray_errors() -> Iterator[None]:
    try:
        yield
    except _NODE_LOSS_ERRORS as error:
        raise NodeLostError(type(error).__name__) from None
    except exceptions.OutOfMemoryError:
        raise BackendError("Ray killed it for lack of memory. Set cluster.memory_gb.") from None
    except (exceptions.RayError, OSError) as error:
        raise BackendError(f"Ray could not run it: {error}") from None


class RayExecutor(RemoteExecutor):
    display_name = "the Ray cluster"

    def __init__(self, config: SweepConfig, store: Store, log_message: MessageCallback) -> None:
        _connect_cluster(_choose_address(config.cluster.address))
        self._remote_function: Any = ray.remote(_create_task_function())
        self._pending_refs: set[Any] = set()
        self._last_feasible_times: dict[str, float] = {}  # when a node last satisfied each resource request
        super().__init__(config, store, log_message)

    def _has_gpus(self) -> bool:
        with _translate_ray_errors():
            return "GPU" in ray.cluster_resources()

    def _run_job(
        self, request: RemoteStepRequest, needs_gpu: bool, excluded_nodes: list[str]
    ) -> Iterator[JobResult | None]:
        memory_bytes = int((self._cluster.memory_gb or 0) * 2**30)
        gpu_type = self._cluster.gpu_type if needs_gpu else None
        resources = {"CPU": self._cluster.cpus, "GPU": int(needs_gpu), "memory": memory_bytes}
        resources |= {f"accelerator_type:{gpu_type}": 1} if gpu_type else {}
        task = self._remote_function.options(
            name=request.step.label,
            num_cpus=self._cluster.cpus,
            num_gpus=int(needs_gpu),
            memory=memory_bytes or None,
            accelerator_type=gpu_type,
            label_selector={"ray.io/node-id": f"!in({','.join(excluded_nodes)})"} if excluded_nodes else None,
            max_retries=0,
        )
        with _translate_ray_errors():
            self._check_feasible(resources, excluded_nodes)
            result_ref = task.remote(*extract_secrets(pickle.dumps((run_step_on_node, request))))
            self._pending_refs.add(result_ref)
            submit_time = last_check_time = time.monotonic()
            try:
                while not ray.wait([result_ref], timeout=0.05)[0]:
                    if time.monotonic() > last_check_time + _FEASIBILITY_POLL_SECONDS:
                        self._check_feasible(resources, excluded_nodes)
                        last_check_time = time.monotonic()
                        if (
                            last_check_time > submit_time + QUEUE_TIMEOUT_SECONDS
                            and not request.start_marker.exists()
                        ):
                            raise BackendError(
                                f"Ray did not start a task with {_format_resources(resources)} "
                                f"in {QUEUE_TIMEOUT_SECONDS:g} s. See `ray status`."
                            )
                    yield None
            except BackendError:
                ray.cancel(result_ref)
                raise
            self._pending_refs.remove(result_ref)
            result = ray.get(result_ref)
        yield NodeRejection(*result) if isinstance(result, tuple) else result

    def _check_feasible(self, resources: dict[str, int], excluded_nodes: list[str]) -> None:
        """Raise BackendError if no node has `resources`. Ray itself would wait indefinitely."""
        capacities = [
            {name: node["Resources"].get(name, 0) for name in resources}
            for node in ray.nodes()
            if node["Alive"] and node["NodeID"] not in excluded_nodes
        ]
        request_key, now = f"{resources} {excluded_nodes}", time.monotonic()
        last_feasible_time = self._last_feasible_times.get(request_key)
        if any(all(capacity[name] >= resources[name] for name in resources) for capacity in capacities):
            self._last_feasible_times[request_key] = now
        elif last_feasible_time is None or now > last_feasible_time + _NODE_RETURN_TIMEOUT_SECONDS:
            available = "; ".join(sorted(set(map(_format_resources, capacities))))
            raise BackendError(
                f"no node has the resources that a step requests ({_format_resources(resources)}). "
                f"Available: {available or 'none'}. "
                "The settings are cluster.cpus, cluster.memory_gb, cluster.gpu_type and backend."
            )

    def _disconnect_cluster(self) -> None:
        with suppress(exceptions.RayError, OSError):  # tasks also stop when the sweep's lock is released
            for result_ref in self._pending_refs:
                ray.cancel(result_ref)
            if result_refs := list(self._pending_refs):
                ray.wait(result_refs, num_returns=len(result_refs), timeout=CANCEL_TIMEOUT_SECONDS)
        ray.shutdown()


def _format_resources(resources: dict[str, Any]) -> str:
    return ", ".join(
        f"{amount / 2**30:.4g} GB" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _choose_address(configured_address: str | None) -> str:
    """Return HOST:PORT, ray://HOST:PORT or "auto". Call it where changes to os.environ will be undone."""
    if os.environ.get("RAY_ADDRESS", "").startswith(_HTTP_PREFIXES):
        del os.environ[
            "RAY_ADDRESS"
        ]  # meant for `ray job`; ray.init would prefer it to "auto", and reject it
    if configured_address is None:
        return os.environ.get("RAY_ADDRESS") or "auto"
    if configured_address.startswith(_HTTP_PREFIXES):
        raise ConfigError(
            "cluster.address: expected the head's HOST:PORT (usually port 6379) or ray://HOST:PORT (usually "
            "port 10001), got the URL of a dashboard, which cannot run tasks."
        )
    return configured_address


@contextmanager
def _disable_uv_upload() -> Iterator[None]:
    """Under `uv run`, Ray uploads the working directory, output_dir included. Make that opt-in.

    Ray reads the variable on import, which may have happened in the caller, so set its constant.
    """
    previous_value = getattr(ray_constants, _UV_SETTING, False)
    setattr(ray_constants, _UV_SETTING, previous_value and _UV_SETTING in os.environ)
    try:
        yield
    finally:
        setattr(ray_constants, _UV_SETTING, previous_value)


def _connect_cluster(address: str) -> None:
    """Connect to the cluster at `address`. Unlike ray.init without an address, never start one."""
    if ray.is_initialized():
        raise ConfigError(
            "executor=ray needs its own connection, but this process is already connected to Ray. "
            "Call ray.shutdown() first, or run the sweep in another process."
        )
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray retries a wrong address for many minutes
            url = urlsplit(f"//{address.removeprefix('ray://')}")
            if url.port is None:
                raise ValueError("expected HOST:PORT or ray://HOST:PORT")
            socket.create_connection((url.hostname, url.port), timeout=10).close()
        with _disable_uv_upload():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (RuntimeError, ImportError) as error:  # another version of Ray or Python, or no ray[client]
        ray.shutdown()
        cause = redact_error(" ".join(str(error).split()), address)
        raise ConfigError(
            f"executor=ray cannot use the cluster: {cause} "
            "The sweep needs the cluster's versions of Ray and Python."
        ) from None
    except (OSError, ValueError) as error:
        if type(error).__name__ == "AuthenticationError":  # older releases of Ray lack this class
            raise ConfigError(f"executor=ray failed to authenticate: {error}") from None
        cause = (
            "none runs on this machine" if address == "auto" else redact_error(f"{address}: {error}", address)
        )
        raise ConfigError(
            f"executor=ray found no cluster ({cause}). Start or join one with `ray start`, "
            "or set cluster.address=HOST:PORT."
        ) from None
    finally:
        # Ray replaces the handler only on the main thread. On any other, signal.signal would raise.
        if signal.getsignal(signal.SIGTERM) != sigterm_handler:
            signal.signal(signal.SIGTERM, sigterm_handler)
