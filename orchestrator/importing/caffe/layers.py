"""Converters for the layers of classification and segmentation networks. `x` is the first bottom."""

from functools import reduce
from itertools import pairwise
from math import prod

import numpy as np
from onnx import TensorProto

from orchestrator.errors import ModelError
from orchestrator.importing.caffe.builder import CaffeLayer, GraphBuilder, LayerConverter
from orchestrator.importing.caffe.formats import PrototxtBlock, parse_bool, parse_float
from orchestrator.tensors import Array

_ELTWISE_OPS = {"PROD": "Mul", "0": "Mul", "SUM": "Add", "1": "Add", "MAX": "Max", "2": "Max"}


def _get_spatial_option(options: PrototxtBlock, name: str, default: int, axis_count: int) -> list[int]:
    """Return a size for each spatial axis, specified once, for each axis, or as NAME_h and NAME_w."""
    sizes = options.get_values(name, int) or [default]
    sizes = sizes * axis_count if len(sizes) == 1 else sizes
    if axis_count != 2:
        return sizes
    prefix = name.removesuffix("_size")
    return [options.get_value(f"{prefix}_h", int, sizes[0]), options.get_value(f"{prefix}_w", int, sizes[1])]


def _get_enum_option(options: PrototxtBlock, name: str, choices: list[str]) -> str:
    """Return which of two `choices` is specified, by name or by number. The first is the default."""
    text = options.get_value(name, str, choices[0])
    choice = dict(zip("01", choices, strict=True)).get(text, text)
    if choice not in choices:
        raise ModelError(f"its {name} {choice} is not supported.")
    return choice


def _pad_for_broadcast(shape: list[int], axis: int, target_shape: list[int]) -> list[int]:
    """Append axes of size 1 to `shape`, so that it broadcasts against `target_shape` from `axis` on."""
    return shape + [1] * (len(target_shape) - axis % len(target_shape) - len(shape))


def _add_affine(builder: GraphBuilder, x: str, scale: Array | str, shift: Array | None) -> str:
    if not isinstance(scale, str) and (folded := builder.fold_into_conv(x, scale, shift)):
        return folded
    scaled = builder.add_node("Mul", x, scale)
    return scaled if shift is None else builder.add_node("Add", scaled, shift)


def _convert_convolution(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, (_, in_channels, *size) = layer.get_options("convolution_param"), builder.get_shape(x)
    out_channels, group = options.get_value("num_output", int, 0), options.get_value("group", int, 1)
    if options.get_value("axis", int, 1) != 1:
        raise ModelError("only axis: 1 is supported.")
    if layer.kind == "convolutiondepthwise":
        group = in_channels
    kernel = _get_spatial_option(options, "kernel_size", 0, len(size))
    is_transposed = layer.kind == "deconvolution"
    channels = (in_channels, out_channels // group) if is_transposed else (out_channels, in_channels // group)
    return builder.add_node(
        "ConvTranspose" if is_transposed else "Conv",
        x,
        builder.pop_weights(*channels, *kernel),
        *([builder.pop_weights(out_channels)] if options.get_value("bias_term", parse_bool, True) else []),
        kernel_shape=kernel,
        group=group,
        strides=_get_spatial_option(options, "stride", 1, len(size)),
        pads=_get_spatial_option(options, "pad", 0, len(size)) * 2,
        dilations=_get_spatial_option(options, "dilation", 1, len(size)),
    )


def _convert_inner_product(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, shape = layer.get_options("inner_product_param"), builder.get_shape(x)
    axis = options.get_value("axis", int, 1) % len(shape)
    out_features, in_features = options.get_value("num_output", int, 0), prod(shape[axis:])
    if options.get_value("transpose", parse_bool, False):
        weights = builder.pop_weights(in_features, out_features).T
    else:
        weights = builder.pop_weights(out_features, in_features)
    bias = [builder.pop_weights(out_features)] if options.get_value("bias_term", parse_bool, True) else []
    matrix = x if len(shape) == 2 else builder.add_node("Flatten", x, axis=axis)
    product = builder.add_node("Gemm", matrix, weights, *bias, transB=1)
    return product if axis == 1 else builder.add_node("Reshape", product, [-1, *shape[1:axis], out_features])


def _convert_pooling(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, size = layer.get_options("pooling_param"), np.array(builder.get_shape(x)[2:])
    is_max = _get_enum_option(options, "pool", ["MAX", "AVE"]) == "MAX"
    kernel, stride, pad = (
        np.array(_get_spatial_option(options, name, default, len(size)))
        for name, default in (("kernel_size", 0), ("stride", 1), ("pad", 0))
    )
    is_ceil_mode = options.get_value("ceil_mode", parse_bool, True)
    is_ceil_mode &= _get_enum_option(options, "round_mode", ["CEIL", "FLOOR"]) == "CEIL"
    if options.get_value("global_pooling", parse_bool, False):
        return builder.add_node("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    if min(*kernel, *stride) < 1:
        raise ModelError("it needs a kernel_size and a stride of 1 or more.")
    # Caffe rounds the number of steps up, but drops a last window that would start in the padding.
    steps = (size + 2 * pad - kernel + (stride - 1) * is_ceil_mode) // stride
    steps -= pad.any() & (steps * stride >= size + pad)
    overhang = (steps * stride + kernel - size - 2 * pad).clip(0)
    end_pad = np.where(overhang > 0, pad + overhang, (steps * stride + kernel - size - pad).clip(0))
    pads = [*pad.tolist(), *end_pad.tolist()]
    window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist()}
    if is_max:
        return builder.add_node("MaxPool", x, pads=pads, **window)
    if not overhang.any():
        return builder.add_node("AveragePool", x, pads=pads, count_include_pad=1, **window)
    # The padding counts towards the average, but the overhang beyond it does not.
    if pad.any():
        x = builder.add_node("Pad", x, [0, 0, *pad, 0, 0, *(end_pad - overhang)])
    return builder.add_node("AveragePool", x, pads=[0] * len(size) + overhang.tolist(), **window)


def _convert_relu(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    slope = layer.get_options("relu_param").get_value("negative_slope", parse_float, 0.0)
    return builder.add_node("LeakyRelu", x, alpha=slope) if slope else builder.add_node("Relu", x)


def _convert_prelu(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, shape = layer.get_options("prelu_param"), builder.get_shape(x)
    slope_count = 1 if options.get_value("channel_shared", parse_bool, False) else shape[1]
    return builder.add_node("PRelu", x, builder.pop_weights(*_pad_for_broadcast([slope_count], 1, shape)))


def _convert_power(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options = layer.get_options("power_param")
    for op_type, name, identity in (("Mul", "scale", 1.0), ("Add", "shift", 0.0), ("Pow", "power", 1.0)):
        if (value := options.get_value(name, parse_float, identity)) != identity:
            x = builder.add_node(op_type, x, value)
    return x


def _convert_batch_norm(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, channel_count = layer.get_options("batch_norm_param"), builder.get_shape(x)[1]
    if not options.get_value("use_global_stats", parse_bool, True):
        raise ModelError("use_global_stats: false makes each result depend on the rest of its batch.")
    mean, variance, total_weight = map(builder.pop_weights, (channel_count, channel_count, 1))
    normalizer = 1 / total_weight if total_weight.item() else total_weight
    scale = 1 / np.sqrt(variance * normalizer + options.get_value("eps", parse_float, 1e-5))
    shape = _pad_for_broadcast([channel_count], 1, builder.get_shape(x))
    return _add_affine(builder, x, scale.reshape(shape), (-mean * normalizer * scale).reshape(shape))


def _convert_scale_or_bias(builder: GraphBuilder, layer: CaffeLayer, x: str, other: str | None = None) -> str:
    """The operand is the second bottom `other`, or else a weight blob."""
    options, input_shape = layer.get_options(f"{layer.kind}_param"), builder.get_shape(x)
    axis = options.get_value("axis", int, 1) % len(input_shape)
    axis_count = options.get_value("num_axes", int, 1)
    weight_shape = input_shape[axis : None if axis_count < 0 else axis + axis_count]
    shape = _pad_for_broadcast(builder.get_shape(other) if other else weight_shape, axis, input_shape)
    operand = builder.add_node("Reshape", other, [-1, *shape[1:]]) if other else builder.pop_weights(*shape)
    if layer.kind == "bias":
        return builder.add_node("Add", x, operand)
    bias = builder.pop_weights(*shape) if options.get_value("bias_term", parse_bool, False) else None
    return _add_affine(builder, x, operand, bias)


def _convert_lrn(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, add_node = layer.get_options("lrn_param"), builder.add_node
    size, alpha = options.get_value("local_size", int, 5), options.get_value("alpha", parse_float, 1.0)
    beta, bias = options.get_value("beta", parse_float, 0.75), options.get_value("k", parse_float, 1.0)
    if _get_enum_option(options, "norm_region", ["ACROSS_CHANNELS", "WITHIN_CHANNEL"]) == "ACROSS_CHANNELS":
        return add_node("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "count_include_pad": 1}
    mean_square = add_node("AveragePool", add_node("Mul", x, x), **window)
    return add_node(
        "Mul", x, add_node("Pow", add_node("Add", add_node("Mul", mean_square, alpha), 1.0), -beta)
    )


def _convert_eltwise(builder: GraphBuilder, layer: CaffeLayer, *bottoms: str) -> str:
    options = layer.get_options("eltwise_param")
    if (operation := options.get_value("operation", str, "SUM")) not in _ELTWISE_OPS:
        raise ModelError(f"its operation {operation} is not supported.")
    options.get_values("stable_prod_grad", parse_bool)  # only affects training, so mark it as read
    coefficients = options.get_values("coeff", parse_float) or [1.0] * len(bottoms)
    terms = [
        bottom if coefficient == 1 else builder.add_node("Mul", bottom, coefficient)
        for bottom, coefficient in zip(bottoms, coefficients, strict=True)
    ]
    return reduce(lambda left, right: builder.add_node(_ELTWISE_OPS[operation], left, right), terms)


def _convert_concat(builder: GraphBuilder, layer: CaffeLayer, *bottoms: str) -> str:
    options = layer.get_options("concat_param")
    axis = options.get_value("axis", int, options.get_value("concat_dim", int, 1))
    return builder.add_node("Concat", *bottoms, axis=axis)


def _convert_slice(builder: GraphBuilder, layer: CaffeLayer, x: str) -> list[str]:
    options, shape = layer.get_options("slice_param"), builder.get_shape(x)
    axis = options.get_value("axis", int, options.get_value("slice_dim", int, 1))
    size, top_count = shape[axis], len(layer.tops)
    if axis % len(shape) == 0 and size == 1:
        raise ModelError("it divides the batch, whose samples must be independent.")
    even_points = [size * index // top_count for index in range(1, top_count)]
    edges = [0, *(options.get_values("slice_point", int) or even_points), size]
    return [builder.add_node("Slice", x, [start], [end], [axis]) for start, end in pairwise(edges)]


def _convert_crop(builder: GraphBuilder, layer: CaffeLayer, x: str, reference: str) -> str:
    options, crop_shape = layer.get_options("crop_param"), builder.get_shape(reference)
    axes = list(range(options.get_value("axis", int, 2) % len(crop_shape), len(crop_shape)))
    starts = np.broadcast_to(options.get_values("offset", int) or 0, len(axes))
    ends = starts + np.array(crop_shape[axes[0] :])
    if (ends > builder.get_shape(x)[axes[0] :]).any():
        raise ModelError(f"{crop_shape} does not fit into {builder.get_shape(x)} at its offset.")
    first = int(axes[0] == 0)  # the batch axis is never cropped
    return builder.add_node("Slice", x, starts[first:], ends[first:], axes[first:])


def _convert_flatten(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, shape = layer.get_options("flatten_param"), builder.get_shape(x)
    start = options.get_value("axis", int, 1) % len(shape)
    end = options.get_value("end_axis", int, -1) % len(shape)
    return builder.add_node("Reshape", x, [0] * start + [-1] + shape[end + 1 :])


def _convert_reshape(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options, shape = layer.get_options("reshape_param"), builder.get_shape(x)
    sizes = [size for block in options.get_blocks("shape") for size in block.get_values("dim", int)]
    start = options.get_value("axis", int, 0) % (len(shape) + 1)
    axis_count = options.get_value("num_axes", int, -1)
    if start == 0 and sizes[0] == builder.declared_batch_size and shape[0] == 1:
        sizes[0] = 0
    trailing_sizes = shape[start + axis_count :] if axis_count >= 0 else []
    return builder.add_node("Reshape", x, [0] * start + sizes + trailing_sizes)


def _convert_permute(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    order = layer.get_options("permute_param").get_values("order", int)
    remaining_axes = [axis for axis in range(len(builder.get_shape(x))) if axis not in order]
    return builder.add_node("Transpose", x, perm=order + remaining_axes)


def _convert_argmax(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options = layer.get_options("argmax_param")
    if options.get_value("top_k", int, 1) != 1 or options.get_value("out_max_val", parse_bool, False):
        raise ModelError("only top_k: 1 with out_max_val: false is supported.")
    if axes := options.get_values("axis", int):
        indices = builder.add_node("ArgMax", x, axis=axes[0])
    else:
        flat_indices = builder.add_node("ArgMax", builder.add_node("Flatten", x), axis=1)
        indices = builder.add_node(
            "Reshape", flat_indices, [-1] + [1] * max(2, len(builder.get_shape(x)) - 1)
        )
    return builder.add_node("Cast", indices, to=TensorProto.FLOAT)


def _convert_interp(builder: GraphBuilder, layer: CaffeLayer, x: str, reference: str | None = None) -> str:
    """The bilinear resize of DeepLab and PSPNet, with aligned corners."""
    options, shape = layer.get_options("interp_param"), builder.get_shape(x)
    if options.get_value("pad_beg", int, 0) or options.get_value("pad_end", int, 0):
        raise ModelError("its pad_beg and pad_end are not supported.")
    shrink, zoom = options.get_value("shrink_factor", int, 1), options.get_value("zoom_factor", int, 1)
    scaled = (np.array(shape[2:]) - 1) // shrink * zoom + 1
    option_size = [options.get_value("height", int, scaled[0]), options.get_value("width", int, scaled[1])]
    output_size = np.array(builder.get_shape(reference)[2:] if reference else option_size)
    sizes = builder.add_node("Concat", builder.add_node("Shape", x, end=2), output_size, axis=0)
    modes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    resized = builder.add_node("Resize", x, "", "", sizes, **modes)
    builder.set_shape(resized, [*shape[:2], *output_size.tolist()])
    return resized


def _convert_upsample(builder: GraphBuilder, layer: CaffeLayer, x: str, *masks: str) -> str:
    """The nearest-neighbour resize of YOLO's Caffe ports."""
    if masks:
        raise ModelError("unpooling by a mask, as in SegNet, is not supported.")
    scale = layer.get_options("upsample_param").get_value("scale", parse_float, 2.0)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return builder.add_node("Resize", x, "", [1.0, 1.0, scale, scale], **modes)


def _convert_dropout(builder: GraphBuilder, layer: CaffeLayer, x: str) -> str:
    options = layer.get_options("dropout_param")
    keep_probability = 1 - options.get_value("dropout_ratio", parse_float, 0.5)
    # With scale_train: false, as in ZF Faster R-CNN, the scaling happens at inference.
    is_identity = options.get_value("scale_train", parse_bool, True)
    return x if is_identity else builder.add_node("Mul", x, keep_probability)


LAYER_CONVERTERS: dict[str, LayerConverter] = {
    "convolution": _convert_convolution,
    "convolutiondepthwise": _convert_convolution,
    "depthwiseconvolution": _convert_convolution,
    "deconvolution": _convert_convolution,
    "innerproduct": _convert_inner_product,
    "pooling": _convert_pooling,
    "relu": _convert_relu,
    "prelu": _convert_prelu,
    "relu6": lambda builder, _, x: builder.add_node("Clip", x, 0.0, 6.0),
    "elu": lambda builder, layer, x: builder.add_node(
        "Elu", x, alpha=layer.get_options("elu_param").get_value("alpha", parse_float, 1.0)
    ),
    "sigmoid": lambda builder, _, x: builder.add_node("Sigmoid", x),
    "tanh": lambda builder, _, x: builder.add_node("Tanh", x),
    "absval": lambda builder, _, x: builder.add_node("Abs", x),
    "softmax": lambda builder, layer, x: builder.add_node(
        "Softmax", x, axis=layer.get_options("softmax_param").get_value("axis", int, 1)
    ),
    "power": _convert_power,
    "batchnorm": _convert_batch_norm,
    "scale": _convert_scale_or_bias,
    "bias": _convert_scale_or_bias,
    "lrn": _convert_lrn,
    "eltwise": _convert_eltwise,
    "concat": _convert_concat,
    "slice": _convert_slice,
    "split": lambda _, layer, x: [x] * len(layer.tops),
    "crop": _convert_crop,
    "flatten": _convert_flatten,
    "reshape": _convert_reshape,
    "permute": _convert_permute,
    "argmax": _convert_argmax,
    "interp": _convert_interp,
    "upsample": _convert_upsample,
    "dropout": _convert_dropout,
}
