import io
import shutil

import numpy as np

from benchmarks.models import caffe_nets
from orchestrator.backends.protocol import BuildResult
from orchestrator.backends.simulate import SimulateBackend
from orchestrator.graph.files import load_model
from orchestrator.steps.context import StepContext
from orchestrator.steps.messages import RunResult, StepRequest
from orchestrator.steps.trial import run_baseline_step
from tests.conftest import REPOSITORY_ROOT
from tests.harness import FAST_OVERRIDES, create_runner, run_to_completion
from tests.models import make_images


def test_baseline_keeps_converted_model_when_engine_is_a_different_file(tmp_path, monkeypatch):
    text = 'input: "data" input_shape { dim: [1, 3, 8, 8] }'
    text += caffe_nets.format_layer(
        "c", "Convolution", "data", "convolution_param { num_output: 2 kernel_size: 3 }"
    )
    path = caffe_nets.save_network(
        tmp_path / "net.prototxt", text, {"c": [np.ones((2, 3, 3, 3)), np.zeros(2)]}
    )
    np.save(tmp_path / "data.npy", make_images(16))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    overrides = [f"model.path={path}", f"model.calib_data={tmp_path}/data.npy", *FAST_OVERRIDES]
    with create_runner(tmp_path, *overrides) as runner:
        run_to_completion(runner)
    key = runner.plan.baselines[0].store_key

    # Run it again with an engine that, like TensorRT's, is not the ONNX file.
    def build_engine(self, request, output_directory, group):
        return BuildResult(shutil.copyfile(request.model_path, output_directory / "net.engine").name)

    for kind in ("baseline", "build"):
        shutil.rmtree(tmp_path / "store" / kind)
    monkeypatch.setattr(SimulateBackend, "build_engine", build_engine)
    (log_path := tmp_path / "log").touch()
    request = StepRequest("baseline", "baseline", [], {}, [], str(tmp_path / "store"), str(log_path), 60)
    context = StepContext(request, io.BytesIO(), str(tmp_path))
    run_baseline_step(context, runner.planner.specs[key])
    entry = context.get_entry(key)
    artifacts = entry.decode_value(RunResult).artifacts
    assert artifacts["engine"] == "net.engine"
    assert [value.name for value in load_model(entry.directory / artifacts["model"]).graph.input] == ["data"]
