"""LocalExecutor on a host with several fake GPUs."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from orchestrator import parallel
from orchestrator.config.schema import SweepConfig
from orchestrator.errors import BackendError
from tests.execution.fake_sweep import create_fake_step_environment, run_fake_sweep


@pytest.fixture
def run_on_gpus(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run_rounds(gpu_models, *rounds):
        for name, value in create_fake_step_environment(os.environ, tmp_path, f"pci:{gpu_models}").items():
            monkeypatch.setenv(name, value)
        return run_fake_sweep(tmp_path, rounds, SweepConfig(jobs=4))

    return run_rounds


def get_step_values(sweep):
    assert {status["error"] for status in sweep["statuses"].values()} == {None}
    return [status["value"] for status in sweep["statuses"].values()]


def test_gpus_of_first_model_run_concurrently_and_others_are_excluded(run_on_gpus, tmp_path):
    (tmp_path / "broken-pci3").touch()
    sweep = run_on_gpus("A,B,A,A", ["barrier 1", "barrier 2"])
    assert sorted((value["visible"], value["locks"]) for value in get_step_values(sweep)) == [
        ("GPU-pci0", ["gpu-pci0", "cpu"]),
        ("GPU-pci2", ["gpu-pci2", "cpu"]),
    ]
    assert sweep["hardware"] == "2 x A"
    assert sweep["notices"] == [
        "GPU GPU-pci1 is excluded: it does not match the sweep's environment: expected gpu=A, got B",
        "GPU GPU-pci3 is excluded: the GPU does not answer",
    ]


@pytest.mark.parametrize("visible_devices", ["2,1", "GPU-pci2,GPU-pci1"])
def test_concurrent_sweeps_use_only_visible_gpus_and_never_time_one_at_once(
    run_on_gpus, monkeypatch, visible_devices
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with ThreadPoolExecutor(2) as pool:
        sweeps = list(pool.map(lambda prefix: run_on_gpus("A,A,A", [f"{prefix}{n}" for n in range(4)]), "xy"))
    values = [value for sweep in sweeps for value in get_step_values(sweep)]
    assert {value["gpu"] for value in values} == {"pci1", "pci2"}
    for gpu in ("pci1", "pci2"):
        intervals = sorted(value["interval"] for value in values if value["gpu"] == gpu)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(intervals))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible_devices


def test_gpu_that_breaks_is_excluded_and_its_step_is_rescheduled(run_on_gpus, tmp_path):
    sweep = run_on_gpus("A,A", ["breaks"], ["later 1", "later 2"])
    assert [value["gpu"] for value in get_step_values(sweep)] == ["pci1"] * 3
    assert (tmp_path / "crashes").read_text() == "fake breaks\n"
    assert sweep["notices"][0] == "GPU GPU-pci0 is excluded: the GPU does not answer"
    assert "Aborted" in (tmp_path / "fake breaks.log").read_text().partition("another attempt")[0]


def test_steps_lock_their_own_gpu_after_another_drops_off_the_bus(run_on_gpus):
    sweep = run_on_gpus("A,A,A", ["drops"], ["later 1", "later 2"])
    assert {value["gpu"] for value in get_step_values(sweep)} == {"pci1", "pci2"}
    assert all(value["locks"][0] == f"gpu-{value['gpu']}" for value in get_step_values(sweep))
    assert sweep["notices"][0] == "GPU GPU-pci0 is excluded: the GPU does not answer"


def test_other_gpus_are_used_when_first_is_broken(run_on_gpus, tmp_path):
    (tmp_path / "broken-pci0").touch()
    sweep = run_on_gpus("A,A", ["only"])
    assert [(value["visible"], value["locks"][0]) for value in get_step_values(sweep)] == [
        ("GPU-pci1", "gpu-pci1")
    ]
    assert sweep["notices"] == ["GPU GPU-pci0 is excluded: the GPU does not answer"]


def test_second_gpu_is_pinned_when_first_is_broken_and_has_no_uuid(run_on_gpus, tmp_path):
    for state in ("broken", "unidentified"):
        (tmp_path / f"{state}-pci0").touch()
    assert [value["visible"] for value in get_step_values(run_on_gpus("A,A", ["only"]))] == ["GPU-pci1"]


def test_users_gpu_list_is_probed_when_cuda_enumerates_none(run_on_gpus, tmp_path, monkeypatch):
    (tmp_path / "dropped-pci0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-pci0, GPU-pci2")
    sweep = run_on_gpus("A,A,A", ["only"])
    assert [value["visible"] for value in get_step_values(sweep)] == ["GPU-pci2"]


def test_probe_raises_when_every_gpu_is_broken(run_on_gpus, tmp_path):
    for name in ("pci0", "pci1"):
        (tmp_path / f"broken-{name}").touch()
    with pytest.raises(BackendError, match="this machine cannot run the sweep: the GPU does not answer"):
        run_on_gpus("A,A")


def test_gpu_is_not_excluded_when_other_steps_fill_its_memory(run_on_gpus):
    sweep = run_on_gpus("A,A", ["fills and crashes"])
    assert "SIGABRT" in sweep["statuses"]["fills and crashes"]["error"]
    assert sweep["notices"] == []


def test_step_fails_when_another_gpu_model_inherits_the_index_of_its_gpu(run_on_gpus):
    assert "does not answer" in run_on_gpus("A,B", ["drops"], ["later"])["statuses"]["later"]["error"]


def test_step_that_crashes_on_healthy_gpu_is_not_rescheduled(run_on_gpus, tmp_path):
    sweep = run_on_gpus("A,A", ["crashes"], ["later"])
    assert "SIGABRT" in sweep["statuses"]["crashes"]["error"]
    assert (tmp_path / "crashes").read_text() == "fake crashes\n"
    assert (sweep["statuses"]["later"]["value"]["gpu"], sweep["notices"]) == ("pci0", [])


def test_step_fails_when_no_other_gpu_remains(run_on_gpus):
    assert "SIGABRT" in run_on_gpus("A,A", ["breaks all"])["statuses"]["breaks all"]["error"]


def test_cuda_visible_devices_is_not_set_for_a_single_gpu(run_on_gpus):
    sweep = run_on_gpus("A", ["only"])
    assert [(value["visible"], value["locks"]) for value in get_step_values(sweep)] == [
        (None, ["gpu-pci0", "cpu"])
    ]
    assert sweep["hardware"] == "A"


@pytest.mark.parametrize(("core_count", "reserved_count"), [(3, 0), (4, 1), (64, 1)])
def test_cpu_step_leaves_a_core_for_gpu_timing(run_on_gpus, monkeypatch, core_count, reserved_count):
    if (actual_count := parallel.count_cores()) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setattr(parallel, "count_cores", lambda: core_count)
    sweep = run_on_gpus("A", ["computes on the CPU"], ["builds"], ["times the CPU"])
    core_counts = [value["core_count"] for value in get_step_values(sweep)]
    assert core_counts == [actual_count - reserved_count, actual_count, actual_count]
