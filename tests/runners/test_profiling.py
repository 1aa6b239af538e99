import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from orchestrator.quantization.prepare import prepare_model
from orchestrator.runners.profiling import measure_float_operators
from tests.graph.sequence_models import sample_normal
from tests.models import make_model

HEAD_MACS = 6 * 8 * 2
WEIGHTS = {
    "head": sample_normal(8, 2),
    "w": sample_normal(8, 8),
    "trip_count": 5,
    "true": True,
    **{f"{name}{gates}": sample_normal(2, 8 * gates, 8) for name in "WR" for gates in (1, 3, 4)},
}


def make_subgraph(nodes, inputs, outputs):
    def make_value_infos(names):
        dtypes = {"step": TensorProto.INT64, "condition": TensorProto.BOOL}
        return [
            helper.make_tensor_value_info(name, dtypes[name], [])
            if name in dtypes
            else helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            for name in names
        ]

    return helper.make_graph(nodes, "body", make_value_infos(inputs), make_value_infos(outputs))


def make_recurrent_case(op_type, gates):
    inputs = ["x", f"W{gates}", f"R{gates}"]
    node = make_node(op_type, inputs, ["", "h"], hidden_size=8, direction="bidirectional")
    return [node], 6 * 2 * 2 * gates * 8 * 8


def make_einsum_case(equation, inputs, expected_macs):
    return [make_node("Einsum", inputs, ["h"], equation=equation)], expected_macs


LOOP_BODY = make_subgraph(
    [make_node("MatMul", ["state", "w"], ["next"])], ["step", "condition", "state"], ["condition", "next"]
)
BRANCHES = {
    "then_branch": make_subgraph([make_node("MatMul", ["x", "w"], ["a"])], [], ["a"]),
    "else_branch": make_subgraph([make_node("MatMul", ["w", "w"], ["b"])], [], ["b"]),
}
# Nodes from "x", which is [1, 6, 8], to "h", with their MACs.
CASES = {
    "LSTM": make_recurrent_case("LSTM", 4),
    "GRU": make_recurrent_case("GRU", 3),
    "RNN": make_recurrent_case("RNN", 1),
    "Einsum": make_einsum_case("btc,cd->btd", ["x", "w"], 6 * 8 * 8),
    "Einsum with an ellipsis": make_einsum_case("...c, cd", ["x", "w"], 6 * 8 * 8),
    "Einsum of three operands": make_einsum_case("btc,cd,de->bte", ["x", "w", "w"], 2 * 6 * 8 * 8),
    "Einsum without a sum": make_einsum_case("btc,btc->btc", ["x", "x"], 0),
    "Conv with computed weights": (
        [make_node("Mul", ["x", "x"], ["filters"]), make_node("Conv", ["x", "filters"], ["h"], pads=[2, 2])],
        5 * 6 * 8,
    ),
    "attention": (
        [make_node("MultiHeadAttention", ["x", "x", "x"], ["h"], domain="com.microsoft", num_heads=2)],
        2 * 6 * 6 * 8,
    ),
    "Loop": ([make_node("Loop", ["trip_count", "true", "x"], ["h"], body=LOOP_BODY)], 5 * 6 * 8 * 8),
    "If": ([make_node("If", ["true"], ["h"], **BRANCHES)], 6 * 8 * 8),
}


@pytest.mark.parametrize("case", CASES)
def test_float_operator_percentage_counts_the_work_that_ran(case):
    nodes, expected_macs = CASES[case]
    nodes = [*nodes, make_node("MatMul", ["x", "head"], ["y"])]
    model = prepare_model(make_model(nodes, {"x": ["batch", 6, 8]}, {"y": None, "h": None}, WEIGHTS))
    measured = measure_float_operators(model, {"x": np.ones((1, 6, 8), np.float32)})
    expected = [100 * expected_macs / (expected_macs + HEAD_MACS)] if expected_macs else []
    assert [mac_percent for _, mac_percent in measured] == pytest.approx(expected)
