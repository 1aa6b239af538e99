"""Write a small, untrained Faster R-CNN for Caffe, with the inputs `data` and `im_info`.

python benchmarks/models/caffe_nets.py OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

Weights = dict[str, list[np.ndarray]]  # by layer name
CLASS_COUNT = 5
PYTHON_PROPOSAL = """type: 'Python'
  python_param { module: 'rpn.proposal_layer' layer: 'ProposalLayer' param_str: "'feat_stride': 16" }"""


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _encode_field(number: int, data: bytes) -> bytes:
    return _encode_varint(number << 3 | 2) + _encode_varint(len(data)) + data


def encode_caffemodel(weights: Weights, old: bool = False) -> bytes:
    """Serialize `weights` as a .caffemodel file. `old` selects the V1 format, from before 2015."""
    layer_field, name_field, blob_field = (2, 4, 6) if old else (100, 1, 7)

    def encode_blob(array: np.ndarray) -> bytes:
        shape = _encode_field(7, _encode_field(1, b"".join(map(_encode_varint, array.shape))))
        return _encode_field(blob_field, shape + _encode_field(5, array.astype("<f4").tobytes()))

    return b"".join(
        _encode_field(
            layer_field, _encode_field(name_field, name.encode()) + b"".join(map(encode_blob, arrays))
        )
        for name, arrays in weights.items()
    )


def format_layer(name: str, layer_type: str, bottoms: str, options: str = "", tops: str | None = None) -> str:
    blobs = [f'bottom: "{blob}"' for blob in bottoms.split()] + [
        f'top: "{blob}"' for blob in (tops or name).split()
    ]
    layer_type = layer_type if layer_type.startswith("type:") else f'type: "{layer_type}"'
    return f'layer {{\n  name: "{name}" {layer_type}\n  {" ".join(blobs)}\n  {options}\n}}\n'


def make_faster_rcnn(proposal: str = PYTHON_PROPOSAL) -> tuple[str, Weights]:
    """Return the prototxt text and the weights."""
    normal, weights = np.random.default_rng(0).normal, {}

    def add_weighted_layer(name: str, bottom: str, shape: tuple[int, ...], gain: float = 1.0) -> str:
        weights[name] = [normal(0, gain * (2 / np.prod(shape[1:])) ** 0.5, shape), normal(0, 0.05, shape[0])]
        if len(shape) == 2:
            return format_layer(
                name, "InnerProduct", bottom, f"inner_product_param {{ num_output: {shape[0]} }}"
            )
        kernel_options = f"kernel_size: {shape[2]} pad: {shape[2] // 2}"
        return format_layer(
            name, "Convolution", bottom, f"convolution_param {{ num_output: {shape[0]} {kernel_options} }}"
        )

    def format_relu(blob: str) -> str:
        return format_layer(f"relu_{blob}", "ReLU", blob, tops=blob)

    def format_reshape(name: str, bottom: str, channels: int) -> str:
        return format_layer(
            name, "Reshape", bottom, f"reshape_param {{ shape {{ dim: 0 dim: {channels} dim: -1 dim: 0 }} }}"
        )

    text = 'input: "data"\ninput_shape { dim: 1 dim: 3 dim: 224 dim: 224 }\n'
    text += 'input: "im_info"\ninput_shape { dim: 1 dim: 3 }\n'
    blob, channels = "data", 3
    for stage in range(1, 5):
        text += add_weighted_layer(f"conv{stage}", blob, (16, channels, 3, 3), 1 / 64 if stage == 1 else 1)
        text += format_relu(f"conv{stage}")
        blob, channels = f"pool{stage}", 16
        text += format_layer(
            blob, "Pooling", f"conv{stage}", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"
        )
    text += add_weighted_layer("rpn", blob, (16, 16, 3, 3)) + format_relu("rpn")
    text += add_weighted_layer("rpn_cls_score", "rpn", (18, 16, 1, 1), 0.5) + add_weighted_layer(
        "rpn_bbox_pred", "rpn", (36, 16, 1, 1), 0.05
    )
    text += format_reshape("rpn_pairs", "rpn_cls_score", 2) + format_layer(
        "rpn_softmax", "Softmax", "rpn_pairs"
    )
    text += format_reshape("rpn_cls_prob", "rpn_softmax", 18)
    text += format_layer("proposal", proposal, "rpn_cls_prob rpn_bbox_pred im_info", tops="rois")
    pooling = "roi_pooling_param { pooled_w: 3 pooled_h: 3 spatial_scale: 0.0625 }"
    text += (
        format_layer("pool5", "ROIPooling", f"{blob} rois", pooling)
        + add_weighted_layer("fc6", "pool5", (32, 144))
        + format_relu("fc6")
    )
    text += add_weighted_layer("cls_score", "fc6", (CLASS_COUNT, 32), 0.3) + format_layer(
        "cls_prob", "Softmax", "cls_score"
    )
    return text + add_weighted_layer("bbox_pred", "fc6", (4 * CLASS_COUNT, 32), 0.02), weights


def save_network(path: Path, text: str, weights: Weights) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".caffemodel").write_bytes(encode_caffemodel(weights))
    path.write_text(text)
    return path


if __name__ == "__main__":
    save_network(Path(sys.argv[1], "faster_rcnn.prototxt"), *make_faster_rcnn())
