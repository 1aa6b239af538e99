"""Faster R-CNN's Proposal and ROIPooling layers (Ren et al., 2015), in operators that need no plugin.

Boxes follow py-faster-rcnn: both corners are inclusive, so a width is right - left + 1.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from orchestrator.errors import ModelError
from orchestrator.evaluation.boxes import decode_faster_rcnn
from orchestrator.importing.caffe.builder import CaffeLayer, GraphBuilder, LayerConverter
from orchestrator.importing.caffe.formats import PrototxtBlock, parse_float
from orchestrator.tensors import Array, TensorDict


class _BinWindows(NamedTuple):
    """How the pooling bins of each RoI are covered along one spatial axis."""

    window_sizes: list[int]  # powers of two
    table_indices: list[str]  # two tensors [rois, bins]: each bin's two windows, in the table of maxima
    mask: str  # [rois, bins]: 1 where the bin is not empty


def detections(outputs: TensorDict, nms_iou: float = 0.3) -> Array:
    """A `model.decoder` for the outputs rois, bbox_pred and cls_prob. Class 0 is the background."""
    if missing := {"rois", "bbox_pred", "cls_prob"} - outputs.keys():
        raise ModelError(f"the model has no output '{min(missing)}', only {list(outputs)}.")
    return decode_faster_rcnn(outputs["rois"], outputs["bbox_pred"], outputs["cls_prob"], nms_iou)


def _generate_anchors(options: PrototxtBlock, height: int, width: int) -> tuple[Array, Array]:
    """Return the anchors' centres and sizes, ordered by row, column, aspect ratio and scale."""
    base_size, stride = options.get_value("base_size", int, 16), options.get_value("feat_stride", int, 16)
    ratios = np.array(options.get_values("ratio", parse_float) or [0.5, 1, 2])
    scales = np.array(options.get_values("scale", parse_float) or [8.0, 16, 32])
    widths = np.round(base_size / np.sqrt(ratios))
    sizes = (np.column_stack([widths, np.round(widths * ratios)])[:, None] * scales[:, None]).reshape(-1, 2)
    cells = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1).reshape(-1, 2)
    return np.repeat(cells * stride + base_size / 2, len(sizes), axis=0), np.tile(sizes, (len(cells), 1))


def _convert_proposal(
    builder: GraphBuilder, layer: CaffeLayer, scores: str, deltas: str, im_info: str
) -> list[str]:
    """The outputs always have post_nms_topn rows, padded with zeros after the last proposal."""
    add_node = builder.add_node
    is_python = layer.type.startswith("Python")
    options = layer.get_python_options() if is_python else layer.get_options("proposal_param")
    pre_nms_count = options.get_value("pre_nms_topn", int, 6000)
    post_nms_count = options.get_value("post_nms_topn", int, 300)
    _, channel_count, height, width = builder.get_shape(scores)
    anchor_centres, anchor_sizes = _generate_anchors(options, height, width)
    anchor_count = len(anchor_centres)
    if 2 * anchor_count != channel_count * height * width:
        raise ModelError(
            f"its scales and ratios do not give the {channel_count // 2} anchors that have scores."
        )

    def flatten_by_anchor(tensor: str, column_count: int) -> str:
        return add_node("Reshape", add_node("Transpose", tensor, perm=[0, 2, 3, 1]), [-1, column_count])

    def slice_columns(tensor: str, start: int, end: int) -> str:
        return add_node("Slice", tensor, [start], [end], [1])

    scores = flatten_by_anchor(slice_columns(scores, channel_count // 2, channel_count), 1)
    deltas = flatten_by_anchor(deltas, 4)
    im_info = add_node("Reshape", im_info, [-1])
    centres = add_node("Add", add_node("Mul", slice_columns(deltas, 0, 2), anchor_sizes), anchor_centres)
    half_sizes = add_node("Mul", add_node("Exp", slice_columns(deltas, 2, 4)), anchor_sizes / 2)
    last_pixel = add_node("Sub", add_node("Gather", im_info, [1, 0]), 1.0)
    top_left, bottom_right = (
        add_node("Max", add_node("Min", add_node(op_type, centres, half_sizes), last_pixel), 0.0)
        for op_type in ("Sub", "Add")
    )
    exclusive_end = add_node("Add", bottom_right, 1.0)
    min_size = add_node(
        "Mul", add_node("Gather", im_info, 2), options.get_value("min_size", parse_float, 16.0)
    )
    shorter_side = add_node("ReduceMin", add_node("Sub", exclusive_end, top_left), axes=[1])
    scores = add_node("Where", add_node("Less", shorter_side, min_size), -2.0, scores)
    nms_output = add_node(
        "NonMaxSuppression",
        add_node("Reshape", add_node("Concat", top_left, exclusive_end, axis=1), [1, -1, 4]),
        add_node("Reshape", scores, [1, 1, -1]),
        [post_nms_count],
        [options.get_value("nms_thresh", parse_float, 0.7)],
        [-1.0],
    )
    padding_index = anchor_count  # of the row of zeros that is appended to the boxes and the scores
    indices = add_node("Gather", nms_output, 2, axis=1)
    indices = add_node("Concat", indices, [padding_index] * post_nms_count, axis=0)
    indices = add_node("Gather", indices, np.arange(post_nms_count))
    padded_scores = add_node("Concat", scores, np.zeros((1, 1)), axis=0)
    if pre_nms_count < anchor_count:  # by rank, since TensorRT limits TopK to 3,840
        all_scores = add_node("Reshape", scores, [1, -1])
        is_higher = add_node("Greater", all_scores, add_node("Gather", padded_scores, indices))
        ranks = add_node("ReduceSum", add_node("Cast", is_higher, to=TensorProto.INT64), [1], keepdims=0)
        indices = add_node("Where", add_node("Less", ranks, pre_nms_count), indices, padding_index)
    boxes = add_node("Concat", np.zeros((anchor_count, 1)), top_left, bottom_right, axis=1)
    padded_boxes = add_node("Concat", boxes, np.zeros((1, 5)), axis=0)
    return [
        add_node("Gather", tensor, indices) for tensor in (padded_boxes, padded_scores)[: len(layer.tops)]
    ]


def _add_bin_windows(
    builder: GraphBuilder, corners: str, axis: int, size: int, bin_count: int
) -> _BinWindows:
    """Cover each bin with two overlapping windows along the spatial `axis`, which has `size` pixels."""
    add_node = builder.add_node

    def clip_values(tensor: str, minimum: int, maximum: int) -> str:
        return add_node("Min", add_node("Max", tensor, minimum), maximum)

    first, last = (add_node("Gather", corners, column - axis, axis=1) for column in (2, 4))
    # The bin edges for every possible extent of an RoI, rounded in float32 as in Caffe.
    extents = np.arange(1, 4 * size + 1, dtype=np.float32)[:, None]
    edges = extents / np.float32(bin_count) * np.arange(bin_count + 1, dtype=np.float32)
    extent_index = clip_values(add_node("Sub", last, first), 0, len(extents) - 1)
    origin = add_node("Unsqueeze", first, [1])
    start, end = (
        clip_values(add_node("Add", add_node("Gather", rounded.astype(int), extent_index), origin), 0, size)
        for rounded in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:]))
    )
    length = add_node("Sub", end, start)
    window_sizes = [1 << power for power in range(size.bit_length())]
    level_offsets = np.cumsum([0, *(size - window_size + 1 for window_size in window_sizes)])[:-1]
    level_by_length = [0, *(pixel_count.bit_length() - 1 for pixel_count in range(1, size + 1))]
    mask = add_node("Min", length, 1)
    table_indices = [
        add_node("Mul", add_node("Add", edge, add_node("Gather", offsets[level_by_length], length)), mask)
        for edge, offsets in ((start, level_offsets), (end, level_offsets - window_sizes))
    ]
    return _BinWindows(window_sizes, table_indices, add_node("Cast", mask, to=TensorProto.FLOAT))


def _convert_roi_pooling(builder: GraphBuilder, layer: CaffeLayer, x: str, rois: str) -> str:
    """TensorRT has no MaxRoiPool, so this uses a sparse table for range-maximum queries.

    The maximum of a bin is that of four windows whose sides are powers of two.
    """
    add_node, options = builder.add_node, layer.get_options("roi_pooling_param")
    _, channel_count, *size = builder.get_shape(x)
    bin_counts = [options.get_value("pooled_h", int, 0), options.get_value("pooled_w", int, 0)]
    spatial_scale = options.get_value("spatial_scale", parse_float, 1.0)
    scaled_rois = add_node("Mul", add_node("Reshape", rois, [-1, 5]), spatial_scale)
    # Integers from here on, since table indices exceed the range that FP16 represents exactly.
    corners = add_node("Cast", add_node("Floor", add_node("Add", scaled_rois, 0.5)), to=TensorProto.INT64)
    rows, columns = (
        _add_bin_windows(builder, corners, axis, size[axis], bin_counts[axis]) for axis in (0, 1)
    )
    for axis, windows in enumerate((rows, columns)):
        levels = [x]
        for window_size in windows.window_sizes[:-1]:  # a window's maximum is that of its two halves
            halves = (
                add_node("Slice", levels[-1], [start], [end], [2 + axis])
                for start, end in ((0, -window_size), (window_size, size[axis]))
            )
            levels.append(add_node("Max", *halves))
        x = add_node("Concat", *levels, axis=2 + axis)
    table_width = builder.get_shape(x)[3]
    table = add_node("Transpose", add_node("Reshape", x, [channel_count, -1]))

    def add_outer_op(op_type: str, by_row: str, by_column: str) -> str:
        return add_node(op_type, add_node("Unsqueeze", by_row, [2]), add_node("Unsqueeze", by_column, [1]))

    window_maxima = [
        add_node("Gather", table, add_outer_op("Add", add_node("Mul", row, table_width), column))
        for row, column in product(rows.table_indices, columns.table_indices)
    ]
    maxima = add_node("Max", *window_maxima)
    mask = add_node("Unsqueeze", add_outer_op("Mul", rows.mask, columns.mask), [3])
    return add_node("Transpose", add_node("Mul", maxima, mask), perm=[0, 3, 1, 2])


LAYER_CONVERTERS: dict[str, LayerConverter] = {
    "proposal": _convert_proposal,
    "roipooling": _convert_roi_pooling,
}
