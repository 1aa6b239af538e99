"""Factories for tiny ONNX models and their data."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator


def make_model(nodes, inputs, outputs, weights=None, opset=13):
    """Build a model. `inputs` and `outputs` map names to a shape, or to (element type, shape)."""

    def make_value_infos(specs):
        return [
            helper.make_tensor_value_info(
                name, *(spec if isinstance(spec, tuple) else (TensorProto.FLOAT, spec))
            )
            for name, spec in specs.items()
        ]

    arrays = {name: np.asarray(array) for name, array in (weights or {}).items()}
    initializers = [
        numpy_helper.from_array(array.astype(np.float32) if array.dtype == np.float64 else array, name)
        for name, array in arrays.items()
    ]
    graph = helper.make_graph(
        nodes, "test", make_value_infos(inputs), make_value_infos(outputs), initializers
    )
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def make_classifier(seed=0, batch="batch", width=8, class_count=4):
    """Build a residual network from [batch, 3, 8, 8] to [batch, class_count] logits."""
    normal = np.random.default_rng(seed).normal
    return make_model(
        [
            make_node("Conv", ["x", "w1", "b1"], ["c1"], "conv1", pads=[1] * 4),
            make_node("Relu", ["c1"], ["r1"], "relu1"),
            make_node("Conv", ["r1", "w2"], ["c2"], "conv2", pads=[1] * 4),
            make_node("Add", ["c2", "r1"], ["sum"], "add"),
            make_node("Relu", ["sum"], ["r2"], "relu2"),
            make_node("GlobalAveragePool", ["r2"], ["pooled"], "pool"),
            make_node("Flatten", ["pooled"], ["flat"], "flatten"),
            make_node("Gemm", ["flat", "w3", "b3"], ["y"], "head", transB=1),
        ],
        {"x": [batch, 3, 8, 8]},
        {"y": [batch, class_count]},
        {
            "w1": normal(0, 0.3, (width, 3, 3, 3)),
            "b1": normal(0, 0.1, width),
            "w2": normal(0, 0.5 / width**0.5 / 3, (width, width, 3, 3)),
            "w3": normal(0, 1, (class_count, width)),
            "b3": normal(0, 0.1, class_count),
        },
    )


def make_images(count, seed=0):
    """Generate inputs for `make_classifier`. Random channel offsets make the predicted classes differ."""
    normal = np.random.default_rng(seed).normal
    return (normal(0, 0.5, (count, 3, 8, 8)) + normal(0, 1, (count, 3, 1, 1))).astype(np.float32)


def save_model_and_data(directory, model=None, calib_data=None, eval_data=None, name="net"):
    """Write `model` and its data (arrays, or dictionaries of arrays). Return the overrides that name them."""
    onnx.save(model or make_classifier(), directory / f"{name}.onnx")
    overrides = [f"model.path={directory / name}.onnx", "latency.seconds=0.02"]
    for split, data, seed in (("calib", calib_data, 1), ("eval", eval_data, 2)):
        data = make_images(64, seed) if data is None else data
        np.savez(directory / f"{name}-{split}.npz", **(data if isinstance(data, dict) else {"x": data}))
        overrides.append(f"model.{split}_data={directory / name}-{split}.npz")
    return overrides


def run_qdq_model(model, inputs):
    """Run on ONNX's reference evaluator: Python 3.10's ONNX Runtime truncates in an FP16 QuantizeLinear."""
    # The evaluator implements Q/DQ only from opset 19 on.
    evaluator = ReferenceEvaluator(onnx.version_converter.convert_version(model, 19))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))
