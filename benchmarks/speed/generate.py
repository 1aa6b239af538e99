"""Generators of synthetic models and data. Each writes into the working directory, which must be empty.

python -m benchmarks.speed.generate NAME [COUNT ...]
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_RNG = np.random.default_rng(0)


def _write_convolutional_model(
    image_size: tuple[int, int], layers: list[tuple[int, int]], class_count: int | None
) -> None:
    """Write Conv and Relu for each (channels, stride) of `layers`, with residual Adds where shapes match.

    The head is a classifier, or a dense detection head if `class_count` is None.
    """
    nodes: list[onnx.NodeProto] = []
    weights: dict[str, np.ndarray] = {}
    tensor, input_channels = "input", 3

    def add_node(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_weight(*shape: int, gain: float = 1.0) -> str:
        weights[name := f"w{len(weights)}"] = _RNG.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
        return name

    for channels, stride in layers:
        is_residual = (channels, stride) == (input_channels, 1)
        filters = add_weight(channels, input_channels, 3, 3, gain=1 / len(layers) if is_residual else 1.4)
        conv_output = add_node("Conv", tensor, filters, strides=[stride] * 2, pads=[1] * 4)
        tensor = add_node("Relu", add_node("Add", conv_output, tensor) if is_residual else conv_output)
        input_channels = channels
    if class_count:
        features = add_node("Flatten", add_node("GlobalAveragePool", tensor))
        tensor = add_node("Gemm", features, add_weight(class_count, input_channels), transB=1)
    else:
        tensor = add_node("Conv", tensor, add_weight(84, input_channels, 1, 1))
    graph = helper.make_graph(
        nodes,
        "generated",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, *image_size])],
        [helper.make_tensor_value_info(tensor, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(onnx.shape_inference.infer_shapes(model), "model.onnx")


def write_images(image_count: int, image_size: tuple[int, int] = (256, 256)) -> None:
    from PIL import Image  # lazy: the "export" environment has no Pillow

    height, width = image_size
    Path("images").mkdir()
    for image_index in range(image_count):
        noise = Image.fromarray(_RNG.integers(0, 256, (height // 8, width // 8, 3), np.uint8))
        noise.resize((width, height), Image.Resampling.BILINEAR).save(f"images/{image_index:06}.jpg")


def write_small_classifier(image_count: int) -> None:
    write_images(image_count, (64, 64))
    _write_convolutional_model((32, 32), [(16, 1), (32, 2), (32, 1)], class_count=10)


def write_deep_graph(node_count: int, sample_count: int) -> None:
    _write_convolutional_model((8, 8), [(8, 1)] * (node_count // 3), class_count=10)
    np.save("samples.npy", _RNG.normal(size=(sample_count, 3, 8, 8)).astype(np.float32))


def write_detector(image_count: int) -> None:
    write_images(image_count, (600, 1000))
    stages = [layer for channels in (32, 64, 128, 256) for layer in [(channels, 2), (channels, 1)]]
    _write_convolutional_model((600, 1000), [(16, 2), *stages], class_count=None)


def _write_transformer(class_name: str, inputs: dict[str, np.ndarray]) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(num_labels=10, attn_implementation="eager")).eval()
    torch.onnx.export(
        model,
        (),
        "model.onnx",
        kwargs={name: torch.from_numpy(values[:2]) for name, values in inputs.items()},
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch"} for name in [*inputs, "logits"]},
        opset_version=17,
        dynamo=False,
    )
    np.savez("samples.npz", **inputs)


def write_vit(sample_count: int) -> None:
    pixels = _RNG.normal(size=(sample_count, 3, 224, 224)).astype(np.float32)
    _write_transformer("ViTForImageClassification", {"pixel_values": pixels})


def write_bert(sample_count: int) -> None:
    mask = np.arange(384) < _RNG.integers(100, 385, (sample_count, 1))
    inputs = {"input_ids": _RNG.integers(1000, 30000, mask.shape) * mask, "attention_mask": 1 * mask}
    _write_transformer("BertForSequenceClassification", inputs)


GENERATORS: dict[str, Callable[..., None]] = {
    "images": write_images,
    "small_classifier": write_small_classifier,
    "deep_graph": write_deep_graph,
    "detector": write_detector,
    "vit": write_vit,
    "bert": write_bert,
}

if __name__ == "__main__":
    GENERATORS[sys.argv[1]](*map(int, sys.argv[2:]))
