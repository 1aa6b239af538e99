"""Strongly typed builds with NVIDIA's parser and builder. TensorRT-RTX can build without a GPU."""

import importlib
import sys

import pytest
from onnx.helper import make_node

from orchestrator.backends.shapes import create_optimization_profile
from orchestrator.config.schema import ShapeRange, TensorRTConfig
from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph
from orchestrator.quantization.fp16 import find_fp32_nodes
from orchestrator.quantization.prepare import prepare_model
from tests.graph.cases import CASES
from tests.models import make_model
from tests.quantization.helpers import calibrate_minmax, create_qdq_model

MODULE_NAMES = [f"orchestrator.backends.tensorrt.{name}" for name in ("library", "builder")]


@pytest.fixture(scope="module")
def builder_module():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", pytest.importorskip("tensorrt_rtx"))
        for name in MODULE_NAMES:
            patch.delitem(sys.modules, name, raising=False)
        yield importlib.import_module(MODULE_NAMES[-1])
        for name in MODULE_NAMES:
            del sys.modules[name]


def test_rtx_is_detected_as_strongly_typed_without_calibrators(builder_module):
    assert builder_module.CAPABILITIES.is_strongly_typed(TensorRTConfig())
    assert not builder_module.CAPABILITIES.calibrators


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_builder_serializes_engine_for_every_model_pattern(builder_module, case, int8):
    model, inputs, ranges = calibrate_minmax(CASES[case])
    builder = builder_module.EngineBuilder(TensorRTConfig(workspace_mb=256, optimization_level=2))
    builder.parse_reduced_precision(
        create_qdq_model(model, ranges) if int8 else model,
        int8=int8,
        fp32_nodes=find_fp32_nodes(Graph(model), ranges),
    )
    assert [tensor.name for tensor in builder.list_inputs()] == list(inputs)
    assert len(builder.serialize_engine(create_optimization_profile(inputs))) > 1000


def test_builder_serializes_fp32_engine_with_shape_range_and_extra_outputs(builder_module):
    model, inputs, ranges = calibrate_minmax(CASES["classifier"])
    builder = builder_module.EngineBuilder(TensorRTConfig())
    builder.parse_fp32(model, ranges)
    profile = create_optimization_profile(inputs, {"x": ShapeRange([1, 3, 8, 8], [64, 3, 8, 8])})
    assert len(builder.serialize_engine(profile)) > 1000


def test_parse_error_names_operator_and_setting_when_plugin_is_missing(builder_module):
    nodes = [make_node("Unregistered", ["x"], ["y"], domain="custom")]
    model = prepare_model(make_model(nodes, {"x": ["n", 2]}, {"y": ["n", 2]}))
    with pytest.raises(ModelError, match=r"Unregistered.*model\.plugins"):
        builder_module.EngineBuilder(TensorRTConfig()).parse_fp32(model, ())
