import subprocess
import sys

import pytest

from orchestrator.errors import ModelError
from orchestrator.graph.graph import Graph
from orchestrator.quantization.formats import INT8
from orchestrator.quantization.plan import PrecisionPlan, resolve_precision_plan
from tests.conftest import REPOSITORY_ROOT
from tests.models import make_classifier
from tests.quantization.helpers import find_points, prepare_case


@pytest.mark.parametrize(("pattern", "quantized_layers"), [("conv*", ["head"]), ("Gemm", ["conv1", "conv2"])])
def test_keep_float_pattern_matches_name_or_operator_type(pattern, quantized_layers):
    points = find_points(prepare_case("classifier"), [pattern])
    assert [layer.node.name for layer in points.layers] == quantized_layers


@pytest.mark.parametrize(("pattern", "message"), [("cnov*", "matches no layer"), ("*", "every layer")])
def test_resolve_precision_plan_raises_when_pattern_matches_nothing_or_everything(pattern, message):
    with pytest.raises(ModelError, match=message):
        resolve_precision_plan(prepare_case("classifier"), [pattern])


def test_attention_pattern_is_accepted_when_model_has_no_attention():
    assert resolve_precision_plan(prepare_case("classifier"), ["attention"]).float_layers == []


def test_float_layers_are_in_graph_order_and_keep_float_is_in_request_order():
    graph = prepare_case("squeeze_excite")
    plan = resolve_precision_plan(graph, ["project*"]).exclude_nodes(graph, ["apply_gate", "depthwise_conv"])
    assert plan.float_layers == ["depthwise_conv", "project_conv"]
    assert plan.keep_float == ["project*", "apply_gate", "depthwise_conv"]
    assert (plan.get_format("apply_gate"), plan.get_format("squeeze")) == (None, INT8)
    assert resolve_precision_plan(graph, plan.keep_float) == plan


def test_exclude_nodes_does_not_treat_node_name_as_pattern():
    model = make_classifier()
    model.graph.node[0].name = "Conv"
    graph = Graph(model)
    layers = PrecisionPlan().exclude_nodes(graph, ["Conv"]).select_layers(graph)
    assert [layer.node.name for layer in layers] == ["conv2", "head"]


@pytest.mark.parametrize("module", ["plan", "cache", "histogram"])
def test_module_import_does_not_load_onnx_or_numba(module):
    script = (
        f"import sys, orchestrator.quantization.{module}\n"
        "assert not {'onnx', 'onnxruntime', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True)
