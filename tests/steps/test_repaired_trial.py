"""Repaired trials through the command line."""

import json

import numpy as np
import pytest
from onnx.helper import make_node

from orchestrator.graph.files import load_model
from orchestrator.graph.graph import Graph
from orchestrator.quantization.cache import read_cache
from tests.models import make_images, make_model, save_model_and_data


def make_imbalanced_model():
    """Channel ranges differ by 1000x before a depthwise convolution, whose weights cancel the difference."""
    normal, gains = np.random.default_rng(0).normal, np.geomspace(1, 1000, 16).reshape(-1, 1, 1, 1)
    nodes = [
        make_node("Conv", ["x", "expand"], ["wide"], "expand"),
        make_node("Relu", ["wide"], ["active"]),
        make_node("Conv", ["active", "depthwise"], ["even"], "depthwise", group=16),
        make_node("Conv", ["even", "project"], ["y"], "project"),
    ]
    weights = {
        "expand": normal(0, 1, (16, 3, 1, 1)) * gains,
        "depthwise": normal(0, 1, (16, 1, 3, 3)) / gains,
        "project": normal(0, 1, (4, 16, 1, 1)),
    }
    return make_model(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 4, 6, 6]}, weights)


@pytest.fixture(scope="module")
def model_overrides(shared_cli):
    return save_model_and_data(shared_cli.directory, make_imbalanced_model(), make_images(256, 1))


def test_repaired_trial_is_added_when_no_trial_is_within_budget(shared_cli, model_overrides):
    sweep = shared_cli.run_command("-m", *model_overrides, "backend=simulate,onnxruntime", "rank_layers=true")
    trials = {(trial["params"]["backend"], trial["repaired"]): trial for trial in sweep.trials}
    for backend in ("simulate", "onnxruntime"):
        plain, repaired = trials[backend, False], trials[backend, True]
        assert (plain["within_budget"], repaired["within_budget"]) == (False, True)
        assert any("Equalized" in note for note in repaired["notes"])
        assert (
            json.loads((sweep.sweep_directory / plain["artifacts"]["ranking"]).read_text())[0]["name"]
            == "depthwise"
        )
    assert sweep.results["recommendations"][0]["run"] == trials["simulate", True]["id"]

    artifacts = {
        role: sweep.sweep_directory / path for role, path in trials["simulate", True]["artifacts"].items()
    }
    assert set(read_cache(artifacts["cache"]).scales) <= set(
        Graph(load_model(artifacts["model"])).list_activations()
    )


def test_baseline_is_recommended_when_trial_is_over_budget_without_repair(shared_cli, model_overrides):
    sweep = shared_cli.run_command(*model_overrides, "backend=simulate", "repair=never", expected_status=3)
    assert [trial["within_budget"] for trial in sweep.trials] == [False]
    assert sweep.results["recommendations"][0]["run"] == sweep.results["baselines"][0]["id"]


def test_segmenter_repair_targets_classes_instead_of_raw_outputs(cli):
    """`side` is inaccurate in INT8 unless a layer stays in float. The classes come from `y`."""
    normal, gains = np.random.default_rng(0).normal, np.geomspace(1, 1000, 8).reshape(-1, 1, 1, 1)
    nodes = [
        make_node("Conv", ["x", "pick"], ["y"], "pick"),
        make_node("Conv", ["x", "expand"], ["wide"], "expand"),
        make_node("ConvTranspose", ["wide", "up"], ["side"], "up"),
    ]
    weights = {
        "pick": np.eye(3)[..., None, None],
        "expand": normal(0, 1, (8, 3, 1, 1)) * gains,
        "up": normal(0, 1, (8, 3, 1, 1)) / gains,
    }
    shape = ["n", 3, 8, 8]
    model = make_model(nodes, {"x": shape}, {"y": shape, "side": shape}, weights)
    overrides = [
        *save_model_and_data(cli.directory, model, make_images(64, 1)),
        "backend=simulate",
        "repair=always",
    ]

    def count_float_layers(*task_overrides):
        repaired = cli.run_command(*overrides, *task_overrides).trials[-1]
        assert repaired["within_budget"]
        return repaired["metrics"]["float_layers"]

    assert count_float_layers("model.task=segmentation", "model.outputs=y") == 0
    assert count_float_layers("model.task=outputs") == 1


def test_repair_keeps_only_named_node_in_float_when_its_name_is_an_operator_type(cli):
    normal, gains = np.random.default_rng(0).normal, np.geomspace(1, 1000, 8).reshape(-1, 1, 1, 1)
    nodes = [
        make_node("Conv", ["x", "expand"], ["wide"], "expand"),
        make_node("ConvTranspose", ["wide", "up"], ["y"], "Conv"),
    ]
    weights = {"expand": normal(0, 1, (8, 3, 1, 1)) * gains, "up": normal(0, 1, (8, 3, 1, 1)) / gains}
    model = make_model(nodes, {"x": ["n", 3, 8, 8]}, {"y": ["n", 3, 8, 8]}, weights)
    sweep = cli.run_command(*save_model_and_data(cli.directory, model), "backend=simulate")
    assert [trial["metrics"]["float_layers"] for trial in sweep.trials] == [0, 1]
