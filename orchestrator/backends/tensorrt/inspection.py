"""Parsing each layer's precision from the JSON of TensorRT's engine inspector."""

import re
from collections.abc import Mapping
from typing import Any

from orchestrator.backends.protocol import EngineLayer

# The spelling varies between versions: "Int8", "... Int8 format", "Half", "Row major linear FP16 format".
_PRECISION_PATTERNS = {
    "int8": "int8", "fp8": "fp8", "fp16": "fp16|half", "bf16": "bf16|bfloat16",
    "fp32": "fp32|float", "int32": "int32", "int64": "int64", "bool": "bool",
}  # fmt: skip


def parse_layers(engine_information: Mapping[str, Any], timings: Mapping[str, float]) -> list[EngineLayer]:
    """Return the layers that launch a kernel. `timings` maps a layer's name to its milliseconds."""
    return [
        EngineLayer(
            layer["Name"], layer.get("LayerType", ""), _parse_precision(layer), timings.get(layer["Name"])
        )
        for layer in engine_information["Layers"]
        if layer.get("LayerType") not in ("NoOp", "Constant")
    ]


def _parse_precision(layer: Mapping[str, Any]) -> str:
    if layer.get("LayerType") in ("Myelin", "kgen"):
        return "unknown"  # a fused subgraph, whose input type does not determine its internal precision
    tensors = [*layer.get("Inputs", []), *layer.get("Outputs", [])]
    data_type = tensors[0].get("Format/Datatype", tensors[0].get("Datatype", "")) if tensors else ""
    for precision, pattern in _PRECISION_PATTERNS.items():
        if re.search(rf"\b({pattern})\b", data_type, re.IGNORECASE):
            return precision
    return "unknown"
