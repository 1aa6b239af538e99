"""Building an ONNX graph from a Caffe network, layer by layer."""

import inspect
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper

from orchestrator.errors import ModelError
from orchestrator.importing.caffe.formats import PrototxtBlock
from orchestrator.importing.converters import OPSET
from orchestrator.tensors import Array

# Takes the GraphBuilder, the CaffeLayer and a tensor name for each bottom. Returns one for each top.
LayerConverter = Callable[..., str | list[str]]

_TRAINING_OPTION_SUFFIXES = ("filler", "engine", "moving_average_fraction", "force_nd_im2col")


class CaffeLayer:
    """A layer of a prototxt. `kind` is its normalized `type`, the key of its converter."""

    def __init__(self, block: PrototxtBlock) -> None:
        self._block, self._option_blocks = block, list[PrototxtBlock]()
        self.name, self.type = block.get_value("name", str, ""), block.get_value("type", str, "")
        self.bottoms, self.tops = block.get_values("bottom", str), block.get_values("top", str)
        self.kind = self.type.lower().replace("_", "")  # older files have INNER_PRODUCT
        if self.kind == "python":
            self.type = f"Python {self._get_block('python_param').get_value('layer', str, '')}"
            self.kind = "proposal" if self.type == "Python ProposalLayer" else self.kind

    @property
    def is_deployed(self) -> bool:
        def list_phases(rule_name: str) -> list[str]:
            return [rule.get_value("phase", str, "TEST") for rule in self._block.get_blocks(rule_name)]

        return "TEST" in (list_phases("include") or ["TEST"]) and "TEST" not in list_phases("exclude")

    def get_options(self, name: str) -> PrototxtBlock:
        """Return the option block `name`, and register it for `check_options_read`."""
        self._option_blocks.append(block := self._get_block(name))
        return block

    def get_python_options(self) -> PrototxtBlock:
        """Return the `param_str` of a Python layer as an option block."""
        text = self._get_block("python_param").get_value("param_str", str, "{}").replace("\\n", "\n")
        try:
            options = dict(yaml.safe_load(text.replace("!!python/tuple", "")))  # the COCO models use this tag
        except (yaml.YAMLError, TypeError, ValueError):
            raise ModelError("its param_str is not a YAML dictionary.") from None
        # The names become singular, as in the C++ layer.
        fields = {name.removesuffix("s"): list(map(str, np.ravel(value))) for name, value in options.items()}
        self._option_blocks.append(block := PrototxtBlock(fields))
        return block

    def check_options_read(self) -> None:
        """Raise ModelError for an option that the converter ignored, since it might change the result."""
        # A fork of Caffe may add options to a layer whose converter reads none.
        for block in self._option_blocks or [self._get_block(f"{self.kind}_param")]:
            for name in block.unread_fields:
                if not name.endswith(_TRAINING_OPTION_SUFFIXES):
                    raise ModelError(f"its option {name} is not supported.")

    def _get_block(self, name: str) -> PrototxtBlock:
        return [PrototxtBlock(), *self._block.get_blocks(name)][-1]


class GraphBuilder:
    """Accumulates ONNX nodes and initializers. Shapes are inferred for a batch of one."""

    def __init__(
        self,
        input_shapes: dict[str, list[int]],
        layers: list[CaffeLayer],
        output_blobs: list[str],
        weights: dict[str, list[Array]],
    ) -> None:
        self.declared_batch_size = next(iter(input_shapes.values()))[0]
        self._output_blobs, self._weights = output_blobs, weights
        self._last_consumers = {blob: layer for layer in layers for blob in layer.bottoms}
        self._last_producers = {blob: layer for layer in layers for blob in layer.tops}
        self._input_names = [name for name in input_shapes if name in self._last_consumers]
        self._types = {
            name: helper.make_tensor_type_proto(TensorProto.FLOAT, [1, *shape[1:]])
            for name, shape in input_shapes.items()
        }
        self._tensors_by_blob = {name: name for name in input_shapes}  # each blob's latest value
        self._visited_layers: set[CaffeLayer] = set()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._layer, self._remaining_weights = layers[0], list[Array]()  # of the layer being converted

    def add_layer(self, layer: CaffeLayer, convert_layer: LayerConverter) -> None:
        self._layer, self._remaining_weights = layer, list(self._weights.get(layer.name, []))
        self._visited_layers.add(layer)
        try:
            tensors = self._run_converter(layer, convert_layer)
        except (
            ModelError,
            TypeError,
            ValueError,
            IndexError,
            ZeroDivisionError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise ModelError(f"the {layer.type} layer '{layer.name}': {error}") from None
        for top, tensor in zip(layer.tops, tensors, strict=True):
            # The tops of a Split are one tensor, which must keep its name for the remaining tops.
            self._tensors_by_blob[top] = self._assign_blob_name(
                top, self.add_node("Identity", tensor) if tensors.count(tensor) > 1 else tensor
            )

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output's name. `inputs` other than names become initializers."""
        input_names = [
            value if isinstance(value, str) else self._add_initializer(np.asarray(value)) for value in inputs
        ]
        layer_name = self._layer.name or self._layer.type
        output_name = f"{layer_name}/{op_type}_{len(self._nodes)}"
        node_name = output_name if any(node.name == layer_name for node in self._nodes) else layer_name
        node = helper.make_node(op_type, input_names, [output_name], node_name, **attributes)
        input_types = {name: self._types[name] for name in input_names if name}
        input_data = {  # shape inference reads only scalars and vectors
            name: self._initializers[name]
            for name in input_names
            if name in self._initializers and len(self._initializers[name].dims) < 2
        }
        self._types |= onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op_type, OPSET), node, input_types, input_data
        )
        self._nodes.append(node)
        return output_name

    def get_shape(self, tensor: str) -> list[int]:
        return [dimension.dim_value for dimension in self._types[tensor].tensor_type.shape.dim]

    def set_shape(self, tensor: str, shape: list[int]) -> None:
        """Declare a shape that ONNX cannot infer."""
        self._types[tensor] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)

    def pop_weights(self, *shape: int) -> Array:
        """Return the current layer's next weight blob, reshaped to `shape`."""
        if not self._remaining_weights:
            raise ModelError("the caffemodel lacks its weights. Do the two files belong together?")
        if (values := self._remaining_weights.pop(0)).size != prod(shape):
            raise ModelError(
                f"it needs weights of shape {list(shape)}, but the caffemodel has {values.size} values."
            )
        return values.reshape(shape)

    def fold_into_conv(self, tensor: str, scale: Array, shift: Array | None) -> str | None:
        """Fold a per-channel affine transform into the Conv that produces `tensor`, so INT8 sees one layer.

        Return the name of the result, or None if it cannot be folded.
        """
        conv = self._nodes[-1] if self._nodes else None
        if conv is None or conv.op_type != "Conv" or conv.output[0] != tensor or self._is_shared(tensor):
            return None
        weights, *bias = (numpy_helper.to_array(self._initializers[name]) for name in conv.input[1:])
        if scale.shape != (len(weights), *[1] * (weights.ndim - 2)):
            return None
        folded_bias = (bias[0] if bias else 0.0) * scale.ravel() + (0.0 if shift is None else shift.ravel())
        for name in conv.input[1:]:
            del self._initializers[name]
        conv.input[1:] = [self._add_initializer(weights * scale[:, None]), self._add_initializer(folded_bias)]
        # Renamed, or a calibration cache from Caffe's own graph would give it the unfolded blob's range.
        conv.output[0] = folded_tensor = f"{self._layer.name}/Conv_{len(self._types)}"
        self._types[folded_tensor] = self._types[tensor]
        return folded_tensor

    def to_model(self, batch_size: int | str) -> onnx.ModelProto:
        """Return the model, with `batch_size` (a number or a symbolic name) on the leading axes."""

        def create_value_info(name: str) -> onnx.ValueInfoProto:
            first_size, *other_sizes = self.get_shape(name)
            leading_size = batch_size if first_size == 1 else first_size if batch_size == 1 else None
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, [leading_size, *other_sizes])

        graph = helper.make_graph(
            self._nodes,
            "caffe",
            [create_value_info(name) for name in self._input_names],
            [create_value_info(self._tensors_by_blob[blob]) for blob in self._output_blobs],
            list(self._initializers.values()),
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)

    def _run_converter(self, layer: CaffeLayer, convert_layer: LayerConverter) -> list[str]:
        """Return a tensor for each top, after checking that all bottoms, options and weights were used."""
        if missing := [blob for blob in layer.bottoms if blob not in self._tensors_by_blob]:
            raise ModelError(f"no layer before it produces the blob '{missing[0]}'.")
        try:
            inspect.signature(convert_layer).bind(self, layer, *layer.bottoms)
        except TypeError:
            raise ModelError(f"it cannot have {len(layer.bottoms)} bottoms.") from None
        result = convert_layer(self, layer, *(self._tensors_by_blob[blob] for blob in layer.bottoms))
        layer.check_options_read()
        if self._remaining_weights:
            raise ModelError("the caffemodel has more blobs for it than it takes.")
        tensors = [result] if isinstance(result, str) else result
        if len(tensors) != len(layer.tops):
            raise ModelError(f"it has {len(layer.tops)} tops, of which {len(tensors)} can be converted.")
        return tensors

    def _assign_blob_name(self, blob: str, tensor: str) -> str:
        """Rename `tensor` to `blob` if it is the blob's final value: in-place layers share one blob."""
        if self._last_producers[blob] is not self._layer or blob in self._types:
            return tensor
        if self._is_shared(tensor):
            tensor = self.add_node("Identity", tensor)
        next(node for node in self._nodes if tensor in node.output).output[0] = blob
        self._types[blob] = self._types[tensor]
        return blob

    def _is_shared(self, tensor: str) -> bool:
        """Return whether anything other than the current layer uses `tensor`."""

        def is_dead(blob: str) -> bool:
            is_overwritten = blob in self._layer.bottoms and blob in self._layer.tops
            is_consumed = self._last_consumers.get(blob) in self._visited_layers
            return is_overwritten or (is_consumed and blob not in self._output_blobs)

        return (
            tensor in self._input_names
            or not all(is_dead(blob) for blob, value in self._tensors_by_blob.items() if value == tensor)
            or any(tensor in node.input for node in self._nodes)
        )

    def _add_initializer(self, values: Array) -> str:
        name = f"{self._layer.name}/constant_{len(self._types)}"
        dtype = np.float32 if values.dtype.kind == "f" else np.int64
        self._initializers[name] = initializer = numpy_helper.from_array(values.astype(dtype), name)
        self._types[name] = helper.make_tensor_type_proto(initializer.data_type, values.shape)
        return name
