"""Print a TensorRT module's capabilities, and the names or signatures that we use and it lacks, as JSON.

Usage: binding_names.py MODULE
"""

import ast
import dataclasses
import importlib
import json
import re
import sys
from pathlib import Path

from orchestrator.backends.tensorrt import capabilities

# The TensorRT class of each expression in our code.
RECEIVER_CLASSES = {
    "self._builder": "Builder", "self._network": "INetworkDefinition", "self._parser": "OnnxParser",
    "self._config": "IBuilderConfig", "self._runtime": "Runtime", "self._engine": "ICudaEngine",
    "self._context": "IExecutionContext", "layer": "ILayer", "tensor": "ITensor",
    "inspector": "EngineInspector", "trt.Runtime(LOGGER)": "Runtime", "profile": "IOptimizationProfile",
    "self._timing_cache": "ITimingCache", "runtime": "Runtime", "engine": "ICudaEngine",
    "refitter": "Refitter",
}  # fmt: skip
SOURCE_FILES = ["backend.py", "builder.py", "calibrators.py", "engine.py", "library.py", "refit.py"]
CALIBRATOR_CLASSES = [
    "IInt8EntropyCalibrator2",
    "IInt8EntropyCalibrator",
    "IInt8MinMaxCalibrator",
    "IInt8LegacyCalibrator",
]


def is_callable_with(method, argument_count):
    """Return whether an overload of the pybind11 `method` accepts `argument_count` arguments after self."""
    for signature in re.findall(r"\(self: [\w.]+(.*)\) ->", method.__doc__):
        parameters = re.split(r", (?=\w+: )", signature)[1:]
        if sum(" = " not in parameter for parameter in parameters) <= argument_count <= len(parameters):
            return True
    return False


def check_names(trt):
    """Return the dotted names that our code uses, and those of them that `trt` lacks."""
    checked_names, missing_names = set(), {name for name in CALIBRATOR_CLASSES if not hasattr(trt, name)}
    for file_name in SOURCE_FILES:
        nodes = list(ast.walk(ast.parse(Path(capabilities.__file__).with_name(file_name).read_text())))
        argument_counts = {node.func: len(node.args) for node in nodes if isinstance(node, ast.Call)}
        for node in (node for node in nodes if isinstance(node, ast.Attribute)):
            receiver = ast.unparse(node.value)
            if receiver in RECEIVER_CLASSES:
                path = [RECEIVER_CLASSES[receiver], node.attr]
            elif re.fullmatch(r"trt(\.\w+)*", receiver):
                path = [*receiver.split(".")[1:], node.attr]
            else:
                continue
            attribute = trt
            for name in path:
                attribute = getattr(attribute, name, None)
            checked_names.add(".".join(path))
            is_method_call = receiver in RECEIVER_CLASSES and node in argument_counts
            if attribute is None or (
                is_method_call and not is_callable_with(attribute, argument_counts[node])
            ):
                missing_names.add(".".join(path))
    return checked_names, missing_names


if __name__ == "__main__":
    trt = importlib.import_module(sys.argv[1])
    checked_names, missing_names = check_names(trt)
    report = {
        "checked_count": len(checked_names),
        "missing": sorted(missing_names),
        "capabilities": dataclasses.asdict(capabilities.TensorRTCapabilities.from_module(trt)),
    }
    print(json.dumps(report))
