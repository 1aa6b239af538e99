"""When engines are built and when they are refitted, on a fake backend. test_gpu.py tests real refits."""

import io
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.backends.protocol import EngineBuildGroup, EngineBuildRequest
from orchestrator.backends.tensorrt.isolation import IsolatedProcess
from orchestrator.config.schema import TensorRTConfig
from orchestrator.errors import BackendError
from orchestrator.graph.files import load_model, save_model
from orchestrator.graph.graph import Graph
from orchestrator.quantization.qdq import list_activation_scale_names
from orchestrator.steps.context import StepContext
from orchestrator.steps.messages import StepRequest
from orchestrator.storage.locks import LockTimeoutError
from orchestrator.storage.store import StoreKey
from tests.backends.fake_backend import ENGINE_FILE, FakeBackend, FakeEngine
from tests.graph.cases import CASES
from tests.harness import wait_until
from tests.quantization.helpers import calibrate_minmax, create_qdq_model

MODEL, INPUTS, RANGES = calibrate_minmax(CASES["classifier"])


class RecordingBackend(FakeBackend):
    """Counts its builds, and appends each first build's number to the timing cache that it started from."""

    def __init__(self, state_directory, refit_defect=None, *, refit=True):
        super().__init__(TensorRTConfig(refit=refit), state_directory)
        self.refit_defect, self.build_count, self.initial_timings = refit_defect, 0, []

    def compile_engine(self, request, output_directory, timing_cache):
        self.build_count += 1
        if timing_cache.write_back:
            self.initial_timings.append(timing_cache.path.read_text() if timing_cache.path.exists() else "")
            timing_cache.path.write_text(f"{self.initial_timings[-1]}{self.build_count}")
        return super().compile_engine(request, output_directory, timing_cache)

    def refit_engine(self, engine_path, request, output_directory):
        if self.refit_defect == "error":
            raise BackendError("the refit failed")
        return super().refit_engine(engine_path, request, output_directory)

    def list_refitted_scales(self, graph):
        return super().list_refitted_scales(graph)[self.refit_defect == "stale_scale" :]

    def load_engine(self, path):
        is_slow = self.refit_defect == "slow" and path.name == ENGINE_FILE
        return FakeEngine(path, 1.1 if is_slow else 1)


@pytest.fixture
def backend(tmp_path):
    return RecordingBackend(tmp_path)


@pytest.fixture
def build_engine(tmp_path):
    """A function that builds one engine, as a new step would, and returns whether it was refitted."""
    step_request = StepRequest(
        "trial", "trial", [], {}, [], str(tmp_path / "store"), str(tmp_path / "log"), 60
    )
    build_numbers = itertools.count()

    def build_engine(
        backend, range_factor=1.0, *, group_name="a", timing_cache_key="net", keep_float=(), ranges=RANGES
    ):
        output_directory = tmp_path / str(next(build_numbers))
        output_directory.mkdir()
        ranges = {name: amax * range_factor for name, amax in ranges.items()}
        qdq_path = save_model(create_qdq_model(MODEL, ranges, keep_float), output_directory / "qdq.onnx")
        group = EngineBuildGroup(
            StepContext(step_request, io.BytesIO(), str(tmp_path)),
            StoreKey("tactics", group_name),
            StoreKey("template", group_name),
            timing_cache_key,
            INPUTS,
            on_entry_used=lambda _: None,
        )
        request = EngineBuildRequest(qdq_path, {}, qdq_path=qdq_path)
        result = backend.build_engine(request, output_directory, group)
        assert load_model(output_directory / result.name) == load_model(qdq_path)
        return result.refitted

    return build_engine


def test_engine_is_refitted_when_only_ranges_differ_and_built_when_layers_differ(build_engine, backend):
    assert [build_engine(backend, factor) for factor in (1, 0.9, 0.8, 0.7)] == [False, True, True, True]
    assert backend.build_count == 2
    assert not build_engine(backend, keep_float=["head"])


@pytest.mark.parametrize("refit_defect", ["error", "stale_scale", "slow"])
def test_template_is_built_once_and_unused_when_validation_fails(build_engine, backend, refit_defect):
    backend.refit_defect = refit_defect
    assert [build_engine(backend, factor) for factor in (1, 0.9, 0.8)] == [False] * 3
    assert backend.build_count == 4


def test_template_derives_from_first_model_when_its_builder_has_equal_scales(build_engine, tmp_path):
    def count_distinct_scales(path):
        graph = Graph(load_model(path))
        return len({float(graph.get_array(name)) for name in list_activation_scale_names(graph)})

    class ScaleMergingBackend(RecordingBackend):
        def refit_engine(self, engine_path, request, output_directory):
            if count_distinct_scales(engine_path) < count_distinct_scales(request.qdq_path):
                raise BackendError("equal scales were merged")
            return super().refit_engine(engine_path, request, output_directory)

    backend = ScaleMergingBackend(tmp_path)
    assert not build_engine(backend)
    assert build_engine(backend, ranges=dict.fromkeys(RANGES, 6.0))
    assert build_engine(backend, 0.9)


def test_engine_is_built_when_refit_of_validated_template_fails(build_engine, backend):
    assert [build_engine(backend), build_engine(backend, 0.9)] == [False, True]
    backend.refit_defect = "error"
    assert not build_engine(backend, 0.8)


@pytest.mark.parametrize(
    ("first_build_fails", "waiter_count", "keep_float", "expected_refit_count", "expected_build_count"),
    [
        (False, 3, [], 3, 2),
        (True, 3, [], 2, 2),
        (True, 1, [], 0, 1),  # the waiter runs the first build, and so needs no template
        (False, 2, ["head"], 0, 3),  # the waiters have other layers, and cannot use a template
    ],
)
def test_one_waiter_warms_up_template_process_during_first_build(
    build_engine,
    tmp_path,
    monkeypatch,
    first_build_fails,
    waiter_count,
    keep_float,
    expected_refit_count,
    expected_build_count,
):
    class BlockingBackend(RecordingBackend):
        has_started = False

        def warm_up_builder(self):
            if not self.has_started:
                self.has_started = True
                wait_until(lambda: warm_ups)
                if first_build_fails:
                    raise BackendError("the build failed")

    backend, warm_ups = BlockingBackend(tmp_path), []
    monkeypatch.setattr(IsolatedProcess, "run_warm_up", lambda _, function: warm_ups.append(function))
    with ThreadPoolExecutor() as pool:
        first_build = pool.submit(build_engine, backend)
        wait_until(lambda: backend.has_started)
        waiters = [
            pool.submit(build_engine, backend, 0.9 - index / 10, keep_float=keep_float)
            for index in range(waiter_count)
        ]
    assert isinstance(first_build.exception(), BackendError) == first_build_fails
    assert sum(waiter.result() for waiter in waiters) == expected_refit_count
    assert backend.build_count == expected_build_count
    assert warm_ups == [backend.warm_up_builder]


def test_template_serves_only_its_own_model_after_tactics_entry_is_replaced(build_engine, backend, tmp_path):
    assert [build_engine(backend), build_engine(backend, 0.9)] == [False, True]
    shutil.rmtree(tmp_path / "store" / "tactics")
    assert [build_engine(backend, factor, keep_float=["head"]) for factor in (1, 0.9)] == [False, False]
    assert build_engine(backend, 0.8)


def test_every_engine_is_built_when_refit_is_disabled(build_engine, tmp_path):
    backend = RecordingBackend(tmp_path, refit=False)
    assert [build_engine(backend, factor) for factor in (1, 0.9)] == [False, False]
    assert backend.build_count == 2


def test_first_build_starts_from_newest_timing_cache_with_same_key(build_engine, backend):
    for group_name, timing_cache_key in ("an", "bn", "cm", "dn"):
        build_engine(backend, group_name=group_name, timing_cache_key=timing_cache_key)
    assert backend.initial_timings == ["", "1", "", "12"]


@pytest.mark.parametrize(("pruned_group", "expected_timings"), [("a", ["", "4"]), ("b", ["1", "14"])])
def test_timings_of_pruned_entry_are_not_inherited_through_its_descendants(
    build_engine, backend, tmp_path, pruned_group, expected_timings
):
    for group_name in "abc":
        build_engine(backend, group_name=group_name)
    shutil.rmtree(tmp_path / "store" / "tactics" / pruned_group)
    for group_name in "de":
        build_engine(backend, group_name=group_name)
    assert backend.initial_timings == ["", "1", "12", *expected_timings]


def test_lock_timeout_during_refit_validation_is_not_stored_as_a_failed_refit(
    build_engine, backend, monkeypatch
):
    def raise_lock_timeout(_):
        raise LockTimeoutError("timed out")

    build_engine(backend)
    with monkeypatch.context() as patch:
        patch.setattr(StepContext, "lock_device_exclusive", raise_lock_timeout)
        with pytest.raises(LockTimeoutError):
            build_engine(backend, 0.9)
    assert build_engine(backend, 0.9)
