import importlib.util
import shutil

import pytest

GPU_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["tensorrt", "pycuda"])) or not shutil.which("nvidia-smi"),
        reason="needs an NVIDIA GPU and the tensorrt extra",
    ),
]
