"""Tiny networks with the defects that repair addresses."""

from collections.abc import Mapping

import numpy as np
import onnx.parser
from onnx import numpy_helper

from orchestrator.data.dataset import Dataset, Sample
from orchestrator.data.loader import BatchLoader
from orchestrator.graph.signature import read_signature
from orchestrator.quantization.prepare import prepare_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from orchestrator.tensors import Array

CHANNEL_SCALES = np.geomspace(1, 300, 8)
RELU = "active = Relu(wide)"
SILU = "gate = Sigmoid(wide)\n active = Mul(wide, gate)"


class Network(Dataset):
    """A prepared model, and the dataset of its input `x`."""

    def __init__(self, model: onnx.ModelProto, samples: Array) -> None:
        self.model, self.samples, self.signature = model, samples, read_signature(model)
        super().__init__(self.signature.inputs)

    def __len__(self) -> int:
        return len(self.samples)

    def load_sample(self, sample_index: int) -> Sample:
        return Sample({"x": self.samples[sample_index][None]})

    def create_loader(self, sample_count: int) -> BatchLoader:
        return BatchLoader(self, range(sample_count))

    def compute_outputs(self, model: onnx.ModelProto, sample_indices: range) -> Array:
        runner = OnnxRuntimeRunner.from_model(model)
        return np.concatenate([runner.run(self[sample_index])["y"] for sample_index in sample_indices])


def sample_normal(*shape: int) -> Array:
    """Return standard normal values, seeded by `shape`."""
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def build_network(
    body: str,
    input_shape: tuple[int, ...],
    initializers: Mapping[str, Array],
    batch_size: int | str = "N",
    outputs: str = "y",
) -> Network:
    """Parse `body` as a graph from `x` to `outputs`. Each node is named after its output."""
    dims = ", ".join(map(str, (batch_size, *input_shape)))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net (float[{dims}] x) => () {{ {body} }}'
    )
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in outputs.split())
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(
        numpy_helper.from_array(values.astype(np.float32), name) for name, values in initializers.items()
    )
    return Network(prepare_model(model), sample_normal(192, *input_shape))


def build_imbalanced_network(
    activation: str, channel_scales: Array = CHANNEL_SCALES, batch_size: int | str = "N"
) -> Network:
    """The input channels of the depthwise layer differ by `channel_scales`, and all of them matter."""
    body = f"""
        wide = Conv<pads = [1, 1, 1, 1]>(x, w1)
        {activation}
        depthwise = Conv<group = 8, pads = [1, 1, 1, 1]>(active, w2)
        rectified = Relu(depthwise)
        mixed = Conv<pads = [1, 1, 1, 1]>(rectified, w3)
        flat = Flatten(mixed)
        y = Gemm<transB = 1>(flat, w4)"""
    scales = channel_scales.reshape(-1, 1, 1, 1)
    weights = {
        "w1": sample_normal(8, 3, 3, 3) * scales,
        "w2": sample_normal(8, 1, 3, 3) / scales,
        "w3": sample_normal(8, 8, 3, 3),
        "w4": sample_normal(5, 128),
    }
    return build_network(body, (3, 4, 4), weights, batch_size)
