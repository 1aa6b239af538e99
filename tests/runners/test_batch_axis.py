import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from orchestrator.errors import ModelError
from orchestrator.graph.graph import copy_model
from orchestrator.quantization.prepare import prepare_model
from orchestrator.runners.batch_axis import check_batch_axis
from tests.graph.cases import CASES
from tests.graph.sequence_models import make_lstm, sample_normal
from tests.models import make_model

WEIGHTS = {"w": sample_normal(8, 8), "head": sample_normal(8, 5)}
HEAD = make_node("MatMul", ["h", "head"], ["y"])


def create_samples(*shapes):
    return [{"x": sample_normal(1, *shape, seed=seed)} for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("returns_last_state", [False, True])
@pytest.mark.parametrize(
    ("shape", "samples"),
    [
        (["seq", "batch", 8], create_samples([36, 8], [36, 8])),
        (["seq", "batch", 8], create_samples([36, 8], [20, 8])),
        (["seq", "batch", 8], create_samples([36, 8])),
        (["a", "b", 8], None),
        (["seq", 1, 8], None),
        (["seq", 4, 8], None),
        ([36, 4, 8], None),
        ([500, 1, 8], None),
    ],
)
def test_time_major_lstm_is_refused_with_its_input_and_likely_axis(shape, samples, returns_last_state):
    model = prepare_model(make_lstm(shape, returns_last_state=returns_last_state))
    with pytest.raises(ModelError, match=r"axis 0 of input 'x' .* probably axis 1\. .*batch_first=True"):
        check_batch_axis(model, samples)


def test_time_major_token_input_is_named_among_several_inputs():
    nodes = [
        make_node("Gather", ["w", "ids"], ["embedded"]),
        make_node("ReduceMean", ["embedded"], ["pooled"], axes=[0]),
        make_node("MatMul", ["pooled", "head"], ["y"]),
        make_node("MatMul", ["features", "head"], ["z"]),
    ]
    inputs = {"features": ["n", 100, 8], "ids": (TensorProto.INT64, ["seq", "n"])}
    model = prepare_model(make_model(nodes, inputs, {"y": None, "z": None}, WEIGHTS))
    with pytest.raises(ModelError, match=r"input 'ids' \[seq, n\] .* probably axis 1\."):
        check_batch_axis(model)


@pytest.mark.parametrize("batch", ["batch", 4])
def test_normalization_over_the_batch_is_refused_without_a_likely_axis(batch):
    nodes = [
        make_node("MatMul", ["x", "w"], ["a"]),
        make_node("ReduceMean", ["a"], ["mean"], axes=[0]),
        make_node("Sub", ["a", "mean"], ["y"]),
    ]
    model = prepare_model(make_model(nodes, {"x": [batch, 8]}, {"y": [batch, 8]}, WEIGHTS))
    with pytest.raises(ModelError, match=r"No other axis .* evaluation mode"):
        check_batch_axis(model)


@pytest.mark.parametrize("batch", ["batch", 1, 3])
def test_lstm_behind_a_transpose_is_accepted(batch):
    check_batch_axis(prepare_model(make_lstm([batch, "seq", 8], batch_first=True)))


@pytest.mark.parametrize("case", CASES)
def test_graph_case_is_accepted(case):
    check_batch_axis(prepare_model(copy_model(CASES[case])))


INDEPENDENT_MODELS = {
    "rounding error from a shared maximum": [
        make_node("ReduceMax", ["a"], ["peak"]),
        make_node("Sub", ["a", "peak"], ["shifted"]),
        make_node("Softmax", ["shifted"], ["h"]),
        HEAD,
    ],
    "output without a batch axis": [make_node("ReduceMean", ["a"], ["y"], axes=[0, 1], keepdims=0)],
    "batch merged with another axis": [make_node("Reshape", ["a", "rows"], ["h"]), HEAD],
    "layer after a selection of rows": [
        make_node("Reshape", ["a", "rows"], ["flat"]),
        make_node("ReduceSum", ["flat", "last"], ["scores"], keepdims=0),
        make_node("TopK", ["scores", "k"], ["top_scores", "top"]),
        make_node("Gather", ["flat", "top"], ["h"]),
        HEAD,
    ],
    "non-maximum suppression": [
        make_node("Split", ["a"], ["boxes", "classes"], axis=2),
        make_node("Transpose", ["classes"], ["scores"], perm=[0, 2, 1]),
        make_node("NonMaxSuppression", ["boxes", "scores", "k"], ["selected"]),
        make_node("Cast", ["selected"], ["y"], to=TensorProto.FLOAT),
    ],
    "noise": [make_node("RandomNormalLike", ["a"], ["noise"]), make_node("Add", ["a", "noise"], ["h"]), HEAD],
    "dropout in training mode": [make_node("Dropout", ["a", "ratio", "true"], ["h"]), HEAD],
    "dropout of a tensor that depends only on the shape": [
        make_node("Shape", ["a"], ["shape"]),
        make_node("Expand", ["ratio", "shape"], ["filled"]),
        make_node("Dropout", ["filled", "ratio", "true"], ["mask"]),
        make_node("Mul", ["a", "mask"], ["h"]),
        HEAD,
    ],
    "custom operator": [make_node("Plugin", ["a"], ["h"], domain="custom"), HEAD],
    "batch of one in a Reshape": [make_node("Reshape", ["a", "single"], ["h"]), HEAD],
}


@pytest.mark.parametrize("case", INDEPENDENT_MODELS)
def test_model_with_independent_samples_is_accepted(case):
    constants = {"rows": [-1, 8], "last": [1], "k": [4], "ratio": 0.5, "true": True, "single": [1, 6, 8]}
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), *INDEPENDENT_MODELS[case]]
    model = make_model(nodes, {"x": ["batch", 6, 8]}, {"y": None}, WEIGHTS | constants)
    check_batch_axis(prepare_model(model))


@pytest.mark.parametrize("output_shape", [["batch", "batch"], ["batch", "texts"]])
def test_pairwise_scores_are_accepted(output_shape):
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Gemm", ["a", "texts"], ["y"], transB=1)]
    inputs = {"x": ["batch", 8], "texts": [output_shape[1], 8]}
    check_batch_axis(prepare_model(make_model(nodes, inputs, {"y": output_shape}, WEIGHTS)))


def test_attention_over_padded_texts_is_accepted():
    nodes = [
        make_node("Gather", ["w", "ids"], ["tokens"]),
        make_node("Einsum", ["tokens", "tokens"], ["scores"], equation="bqc,bkc->qbk"),
        make_node("Where", ["mask", "scores", "lowest"], ["masked"]),
        make_node("Softmax", ["masked"], ["attention"]),
        make_node("Einsum", ["attention", "tokens"], ["h"], equation="qbk,bkc->bqc"),
        HEAD,
    ]
    inputs = {"ids": (TensorProto.INT64, ["batch", "seq"]), "mask": (TensorProto.BOOL, ["batch", "seq"])}
    model = make_model(nodes, inputs, {"y": ["batch", "seq", 5]}, WEIGHTS | {"lowest": -3e38})
    ids = np.array([[3, 1, 4, 0, 0, 0], [2, 7, 1, 5, 6, 0]])
    check_batch_axis(prepare_model(model), [{"ids": row[None], "mask": row[None] > 0} for row in ids])
