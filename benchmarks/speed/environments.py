"""A cached virtual environment for each tool that is compared with the orchestrator."""

import subprocess
import venv
from importlib import metadata
from pathlib import Path

# Every variant decodes and infers with the same library versions, so that only the tools differ.
_COMMON_REQUIREMENTS = [f"{name}=={metadata.version(name)}" for name in ("onnxruntime", "pillow")]
REQUIREMENTS = {
    "onnxruntime": [*_COMMON_REQUIREMENTS, "onnx", "sympy"],
    # Model Optimizer's "onnx" extra, without its GPU packages.
    "modelopt": [
        *_COMMON_REQUIREMENTS,
        "nvidia-modelopt==0.49.0",
        "torch==2.13.0",
        "onnx~=1.21.0",
        "onnxconverter-common~=1.16.0",
        *["cppimport", "lief", "onnx-graphsurgeon", "onnxscript", "onnxslim", "polygraphy"],
    ],
    "export": ["torch==2.13.0", "transformers>=5,<6", "onnx"],
}


def ensure_environment(name: str, parent_directory: Path) -> Path:
    """Return the interpreter of environment `name`. Create it unless it already has REQUIREMENTS[name]."""
    directory, expected_requirements = parent_directory / name, "\n".join(REQUIREMENTS[name])
    requirements_path, interpreter = directory / "requirements.txt", directory / "bin/python"
    if not requirements_path.exists() or requirements_path.read_text() != expected_requirements:
        print(f"Creating the environment {directory}", flush=True)
        venv.create(directory, clear=True, with_pip=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], check=True)
        requirements_path.write_text(expected_requirements)
    return interpreter
