from dataclasses import replace

import pytest

from orchestrator.config.serialization import PROGRAM, format_command, format_yaml

INLINE_MODEL = "model.path=net.onnx model.calib_data=images"


def assert_round_trips(compose_config, sweep):
    (trial,) = sweep.trials
    assert compose_config(format_command(trial).removeprefix(PROGRAM), multirun=False) == sweep
    assert compose_config("", {"config.yaml": format_yaml(trial, sweep)}, multirun=False) == sweep


@pytest.mark.parametrize(
    "line",
    [
        "backend=simulate",
        f"{INLINE_MODEL} backend=onnxruntime onnxruntime.threads=2 preprocess=imagenet preprocess.size=[3,4]",
        f"{INLINE_MODEL} backend=simulate preprocess.layout=nchw",
        "backend=simulate max_drop=1e-7 calib.cache_version=10.10 model.labels=false",
        "backend=tensorrt tensorrt.tactic_sources=[] tensorrt.strongly_typed=false tensorrt.dla_core=0",
        "backend=tensorrt model.shapes.input:0={min:[1,2],max:[4,2]}",
        "backend=tensorrt 'model.shapes.a b.1={min:[1],opt:[2],max:[3]}'",
    ],
)
def test_command_and_yaml_round_trip(compose_config, line):
    assert_round_trips(compose_config, compose_config(line))


@pytest.mark.parametrize(
    "text",
    [
        "a,b",
        " é (1) ",
        "1.10",
        "1e3",
        "off",
        "null",
        'it\'s "so"',
        "a\\",
        "${x}",
        "a\\${x}",
        "[0]",
        "$HOME `x`",
    ],
)
def test_any_string_round_trips(compose_config, text):
    sweep = compose_config(f"{INLINE_MODEL} backend=simulate")
    (trial,) = sweep.trials
    model = replace(trial.model, name=text, path=f"/{text}/net.onnx", keep_float=[text, "b"])
    assert_round_trips(compose_config, replace(sweep, trials=[replace(trial, model=model)]))


def test_free_form_settings_round_trip(compose_config):
    line = "preprocess.inputs.a:0=[1,2] preprocess.inputs.b=b.npy"
    sweep = compose_config(f"{line} model.metric._target_=json.loads model.metric.k=3")
    assert sweep.trials[0].model.metric == {"_target_": "json.loads", "k": 3}
    assert_round_trips(compose_config, sweep)


def test_yaml_includes_sweep_settings_and_command_omits_them(compose_config):
    sweep = compose_config("backend=simulate jobs=3 gates.enabled=true output_dir=elsewhere")
    (trial,) = sweep.trials
    assert compose_config("", {"config.yaml": format_yaml(trial, sweep)}) == sweep
    assert format_command(trial) == format_command(*compose_config("backend=simulate").trials)
