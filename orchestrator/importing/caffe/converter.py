"""The entry point of the Caffe converter: selects the inputs, outputs and layers of a deploy network."""

from pathlib import Path

from orchestrator.errors import ModelError
from orchestrator.graph.files import save_model
from orchestrator.graph.traversal import find_reachable
from orchestrator.importing.caffe import layers, rcnn
from orchestrator.importing.caffe.builder import CaffeLayer, GraphBuilder
from orchestrator.importing.caffe.formats import PrototxtBlock, read_caffemodel, read_prototxt
from orchestrator.importing.converters import ConversionRequest, ConversionResult

_LAYER_CONVERTERS = layers.LAYER_CONVERTERS | rcnn.LAYER_CONVERTERS


def convert_caffe_model(request: ConversionRequest, temp_directory: Path) -> ConversionResult:
    """Convert the prototxt `request.path`. `request.options.outputs` names blobs."""
    assert request.path is not None
    assert request.weights_path is not None
    root = read_prototxt(request.path)
    all_layers = [CaffeLayer(block) for block in [*root.get_blocks("layer"), *root.get_blocks("layers")]]
    deployed_layers = [layer for layer in all_layers if layer.is_deployed]
    input_shapes = _read_input_shapes(root, [layer for layer in deployed_layers if layer.kind == "input"])
    network = [layer for layer in deployed_layers if layer.kind != "input"]
    if not input_shapes or not network:
        raise ModelError(
            f"{request.path} needs inputs and layers. Give the deploy file, not the one for training."
        )
    if request.image_size and (candidates := [shape for shape in input_shapes.values() if len(shape) == 4]):
        # The largest is the image: im_info may have four axes too.
        max(candidates, key=lambda shape: shape[2] * shape[3])[2:] = request.image_size
    output_blobs = request.options.outputs or _find_output_blobs(network)
    network = _select_required_layers(network, output_blobs)
    if unsupported := [layer for layer in network if layer.kind not in _LAYER_CONVERTERS]:
        first_names = {layer.type: layer.name for layer in reversed(unsupported)}
        raise ModelError(
            f"{request.path} has layers that cannot be converted: "
            + ", ".join(f"{layer_type} ('{name}')" for layer_type, name in reversed(first_names.items()))
            + ". Name the blobs before them in model.convert.outputs."
        )
    builder = GraphBuilder(input_shapes, network, output_blobs, read_caffemodel(request.weights_path))
    for layer in network:
        builder.add_layer(layer, _LAYER_CONVERTERS[layer.kind])
    is_single_image = any(layer.kind in rcnn.LAYER_CONVERTERS for layer in network)
    save_model(builder.to_model(1 if is_single_image else "batch"), request.output_path)
    return ConversionResult()


def _read_input_shapes(root: PrototxtBlock, input_layers: list[CaffeLayer]) -> dict[str, list[int]]:
    names, dimensions = root.get_values("input", str), root.get_values("input_dim", int)
    shapes = [block.get_values("dim", int) for block in root.get_blocks("input_shape")]
    shapes += [dimensions[start : start + 4] for start in range(0, len(dimensions), 4)]
    for layer in input_layers:
        blocks = layer.get_options("input_param").get_blocks("shape")
        names += layer.tops
        shapes += [block.get_values("dim", int) for block in blocks] * (
            len(layer.tops) if len(blocks) == 1 else 1
        )
    if len(names) != len(shapes) or not all(shape and min(shape) > 0 for shape in shapes):
        raise ModelError(f"the inputs {names} need a shape each, but have {shapes}.")
    return dict(zip(names, shapes, strict=True))


def _find_output_blobs(network: list[CaffeLayer]) -> list[str]:
    """Return the blobs that no layer consumes, and the proposals, which box decoding needs."""
    unconsumed: list[str] = []
    for layer in network:
        unconsumed = [blob for blob in unconsumed if blob not in layer.bottoms] + layer.tops
    proposals = [layer.tops[0] for layer in network if layer.kind == "proposal"]
    return list(dict.fromkeys(unconsumed + proposals))


def _select_required_layers(network: list[CaffeLayer], output_blobs: list[str]) -> list[CaffeLayer]:
    producers: dict[str, CaffeLayer] = {}  # in-place layers overwrite a blob, so this is its latest producer
    dependencies: dict[CaffeLayer, list[CaffeLayer]] = {}
    for layer in network:
        dependencies[layer] = [producers[blob] for blob in layer.bottoms if blob in producers]
        producers |= dict.fromkeys(layer.tops, layer)
    if missing := [blob for blob in output_blobs if blob not in producers]:
        raise ModelError(f"model.convert.outputs: no layer produces the blob '{missing[0]}'.")
    required = find_reachable([producers[blob] for blob in output_blobs], dependencies.__getitem__)
    return [layer for layer in network if layer in required]
