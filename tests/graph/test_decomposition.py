import numpy as np
import pytest
from onnx.helper import make_node

from orchestrator.graph.decomposition import decompose_unsupported_ops
from orchestrator.graph.graph import copy_model
from tests.graph.cases import CASES, generate_inputs
from tests.models import make_model
from tests.quantization.helpers import calibrate_minmax, run_model


@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes"),
    [
        ("LayerNormalization", ["gain", "shift"], {"axis": 2, "epsilon": 0.1}),
        ("LayerNormalization", ["gain"], {"axis": -2}),
        ("Gelu", [], {}),
        ("Gelu", [], {"approximate": "tanh"}),
        ("HardSwish", [], {}),
        ("Mish", [], {}),
    ],
)
@pytest.mark.parametrize("axes_as_inputs", [False, True])
def test_decomposed_operator_matches_original(op_type, parameters, attributes, axes_as_inputs):
    weights = {"gain": np.linspace(1, 2, 12).reshape(3, 4), "shift": np.ones((3, 4))}
    nodes = [make_node(op_type, ["x", *parameters], ["y"], "unsupported", **attributes)]
    model = make_model(nodes, {"x": ["n", 2, 3, 4]}, {"y": ["n", 2, 3, 4]}, weights, opset=20)
    decomposed = decompose_unsupported_ops(copy_model(model), lambda _: False, axes_as_inputs=axes_as_inputs)
    assert op_type not in [node.op_type for node in decomposed.graph.node]
    inputs = generate_inputs(model)
    np.testing.assert_allclose(run_model(decomposed, inputs), run_model(model, inputs), atol=1e-5)


def test_axes_input_becomes_attribute_when_parser_predates_opset_18():
    model, inputs, _ = calibrate_minmax(CASES["mobile_block"])
    downgraded = decompose_unsupported_ops(copy_model(model), lambda _: True, axes_as_inputs=False)
    assert [len(node.input) for node in downgraded.graph.node if node.op_type == "ReduceMean"] == [1]
    np.testing.assert_allclose(run_model(downgraded, inputs), run_model(model, inputs), atol=1e-6)
