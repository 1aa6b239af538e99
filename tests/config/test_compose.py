import shlex
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.config.schema import PreprocessConfig, ShapeRange
from orchestrator.errors import ConfigError
from orchestrator.sweep.naming import find_swept_keys, format_trial_name
from orchestrator.sweep.resolution import ResolvedTrialConfig

INLINE_MODEL = "model.path=net.onnx model.calib_data=images"
MODEL_FILE = "path: /m/net.onnx\ncalib_data: /m/images\n"
IMAGENET = PreprocessConfig(
    resize="crop", crop_fraction=0.875, divisor=255, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]
)


def test_default_model_is_demo(compose_trials):
    (trial,) = compose_trials()
    assert trial.model.name == "digits"
    assert Path(trial.model.path).is_file()


def test_trials_are_cartesian_product_of_axes(compose_trials):
    trials = compose_trials("calib.algo=entropy2,minmax +calib.seed=range(3) ++batch_size=choice(1,8)")
    actual = [(trial.calib.algo, trial.calib.seed, trial.batch_size) for trial in trials]
    assert actual == list(product(("entropy2", "minmax"), range(3), (1, 8)))


def test_several_values_require_multirun(compose_trials):
    with pytest.raises(ConfigError, match="Add -m"):
        compose_trials("batch_size=1,2", multirun=False)
    assert len(compose_trials("batch_size=1,2 hydra.mode=MULTIRUN", multirun=False)) == 2
    root = {"config.yaml": "defaults: [model: digits, _self_]\nhydra: {mode: MULTIRUN}"}
    assert len(compose_trials("batch_size=1,2", root, multirun=False)) == 2


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (INLINE_MODEL, {}),
        ("'model={path:net.onnx,calib_data:images}'", {}),
        ("+sweep=s", {"sweep/s.yaml": "model: {path: net.onnx, calib_data: images}"}),
        ("+sweep=s", {"sweep/s.yaml": "model: [{path: net.onnx, calib_data: images}]"}),
        ("+run=e", {"run/e.yaml": "# @package _global_\nmodel: {path: net.onnx, calib_data: images}"}),
        (
            "",
            {
                "config.yaml": "defaults: [model: digits, _self_]\n"
                + INLINE_MODEL.replace(" ", "\n").replace("=", ": ")
            },
        ),
        ("", {"config.yaml": "model: {path: net.onnx, calib_data: images}"}),
    ],
)
def test_inline_model_inherits_nothing_from_demo(compose_trials, tmp_path, line, files):
    (trial,) = compose_trials(line, files)
    assert (trial.model.path, trial.model.calib_data) == (f"{tmp_path}/net.onnx", f"{tmp_path}/images")
    assert (trial.model.name, trial.model.eval_data) == (None, None)


def test_user_files_shadow_built_in_files(compose_trials):
    files = {
        "model/digits.yaml": MODEL_FILE,
        "preprocess/imagenet.yaml": "divisor: 2",
        "sweep/nightly.yaml": "batch_size: [7]",
    }
    (trial,) = compose_trials("+sweep=nightly preprocess=imagenet", files)
    assert (trial.model.path, trial.model.preprocess, trial.batch_size) == (
        "/m/net.onnx",
        PreprocessConfig(divisor=2),
        7,
    )


@pytest.mark.parametrize(
    "text",
    [
        "calib: {algo: [minmax, mse]}\nbatch_size: [1, 2]",
        "calib.algo: [minmax, mse]\nbatch_size: [1, 2]",
        "calib.algo: minmax, mse\nbatch_size: range(1,3)",
        "# @package _global_\nsweep: {calib.algo: [minmax, mse], batch_size: [1, 2]}",
        "# @package _global_\nhydra: {sweeper: {params: {+calib.algo: 'minmax,mse', batch_size: '1,2'}}}",
        b"\xef\xbb\xbfcalib.algo: [minmax, mse]\r\nbatch_size:\r\n  - 1\r\n  - 2\r\n",
    ],
)
def test_sweep_file_syntaxes_are_equivalent(compose_config, text):
    sweep = compose_config("+sweep=s", {"sweep/s.yaml": text}, multirun=False)
    trials = sweep.trials
    assert [(trial.calib.algo, trial.batch_size) for trial in trials] == list(
        product(("minmax", "mse"), (1, 2))
    )
    assert sweep.gates.enabled


def test_overrides_take_precedence_over_sweep_file(compose_trials):
    text = "model: {path: a.onnx, calib_data: a}\npreprocess: [imagenet]\nbatch_size: [1, 2]"
    files = {"sweep/s.yaml": text, "model/m.yaml": MODEL_FILE}
    (trial,) = compose_trials("sweep=s.yaml batch_size=4 model=m model.preprocess=unit", files)
    assert (trial.batch_size, trial.model.path) == (4, "/m/net.onnx")
    assert trial.model.preprocess == PreprocessConfig(divisor=255)


def test_list_setting_is_swept_only_as_list_of_lists(compose_trials):
    text = """
        preprocess.mean: [1, 2, 3]
        model.keep_float: [[], [head, stem]]
        model.shapes.x: {min: [1], max: [2]}
        """
    trials = compose_trials("+sweep=s", {"sweep/s.yaml": text})
    assert [trial.model.keep_float for trial in trials] == [[], ["head", "stem"]]
    assert trials[0].model.preprocess.mean == [1, 2, 3]
    assert trials[0].model.shapes == {"x": ShapeRange([1], [2])}


def test_each_option_of_swept_group_keeps_its_own_sweep(compose_trials):
    files = {f"run/{n}.yaml": f"# @package _global_\nsweep: {{batch_size: [{n}, {n}0]}}" for n in (1, 2)}
    assert [trial.batch_size for trial in compose_trials("+run=1,2", files)] == [1, 10, 2, 20]


def test_glob_matches_user_models(compose_trials):
    files = {"model/a.yaml": MODEL_FILE, "model/modèle b.yaml": MODEL_FILE}
    for line in ("'model=glob(*)'", "'model=a,modèle b'"):
        assert [trial.model.name for trial in compose_trials(line, files)] == ["a", "modèle b"]
    assert [trial.model.name for trial in compose_trials("'model=glob(*)'")] == ["digits"]


def test_user_defined_groups_are_composed(compose_trials):
    files = {
        "config.yaml": "defaults: [sweep: a, _self_]",
        "sweep/a.yaml": "batch_size: 1",
        "sweep/b.yaml": "batch_size: 2",
        "calib/quick.yaml": "size: 8",
        "backend/gpu.yaml": "# @package _global_\nbackend: tensorrt",
    }
    trials = compose_trials("model=digits sweep=b calib=quick backend=gpu,simulate", files)
    assert [(trial.batch_size, trial.calib.size, trial.backend) for trial in trials] == [
        (2, 8, "tensorrt"),
        (2, 8, "simulate"),
    ]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (f"{INLINE_MODEL} preprocess=imagenet preprocess.size=299", {}),
        (f"{INLINE_MODEL} model.preprocess.size=299 preprocess=imagenet", {}),
        ("model=m model.preprocess.size=299", {"model/m.yaml": MODEL_FILE + "preprocess: imagenet"}),
        ("model=m", {"model/m.yaml": MODEL_FILE + "preprocess.size: 299\npreprocess: imagenet"}),
        (
            "model=m",
            {"model/m.yaml": MODEL_FILE + "defaults: [/preprocess: imagenet]\npreprocess: {size: 299}"},
        ),
        (f"{INLINE_MODEL} preprocess=p", {"preprocess/p.yaml": "defaults: [imagenet, _self_]\nsize: 299"}),
        (
            f"{INLINE_MODEL} preprocess=p",
            {"preprocess/p.yaml": "# @package model.preprocess\ndefaults: [imagenet@_here_]\nsize: 299"},
        ),
    ],
)
def test_single_value_modifies_preset(compose_trials, line, files):
    assert compose_trials(line, files)[0].model.preprocess == replace(IMAGENET, size=299)


def test_preset_replaces_preprocessing_of_model_file(compose_trials):
    files = {"model/m.yaml": MODEL_FILE + "preprocess: {mean: 5, color: bgr}"}
    actual = [trial.model.preprocess for trial in compose_trials("model=m preprocess=unit,null", files)]
    assert actual == [PreprocessConfig(divisor=255), None]
    files["config.yaml"] = "defaults: [model: m, preprocess: unit]"
    assert compose_trials("", files)[0].model.preprocess == PreprocessConfig(divisor=255)


def test_null_restores_default(compose_trials):
    files = {"config.yaml": "defaults: [model: digits, _self_]\ncalib: {size: 3, algo: mse}\nmax_drop: 5"}
    (trial,) = compose_trials("~calib max_drop=null model.eval_data=null", files)
    assert (trial.calib.size, trial.calib.algo, trial.max_drop, trial.model.eval_data) == (
        None,
        "minmax",
        1,
        None,
    )


def test_interpolations_and_resolvers_are_resolved(compose_trials, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/données")
    files = {
        "config.yaml": """
            defaults: [model: m, _self_]
            paths: {models: "${hydra:runtime.cwd}/models"}
            output_dir: out/${now:%H%M%S%f}
            """,
        "model/m.yaml": "path: ${paths.models}/${model.name}.onnx\ncalib_data: ${oc.env:DATA}/a",
    }
    line = "batch_size=2,4 'calib.batch_size=${batch_size}' 'model.eval_data=${oc.env:UNSET_NAME,/else}/b'"
    trials = compose_trials(line, files)
    assert [trial.calib.batch_size for trial in trials] == [2, 4]
    model = trials[0].model
    assert (model.path, model.calib_data, model.eval_data) == (
        f"{tmp_path}/models/m.onnx",
        "/données/a",
        "/else/b",
    )
    assert compose_trials("paths.models=/é", files)[0].model.path == "/é/m.onnx"
    assert compose_trials("model=digits", files)[0].model.name == "digits"


@pytest.mark.parametrize(
    "name", ["a,b", "my images (2)", "données", "[x]", "1.10", "a=b", "it's", "range(3)"]
)
def test_existing_path_bypasses_override_grammar(compose_trials, tmp_path, name):
    (tmp_path / name).mkdir()
    (trial,) = compose_trials(shlex.quote(f"model.calib_data={name}"), multirun=False)
    assert trial.model.calib_data == f"{tmp_path}/{name}"


def test_string_settings_are_not_parsed_as_other_types(compose_config, compose_trials):
    sweep = compose_config(
        "calib.cache_version=10.10 model.name=off mlflow.experiment=a,1.10 model.keep_float=12"
    )
    (trial,) = sweep.trials
    assert (trial.calib.cache_version, trial.model.name) == ("10.10", "off")
    assert (sweep.mlflow.experiment, trial.model.keep_float) == ("a,1.10", ["12"])
    paths = [
        trial.model.path
        for trial in compose_trials(shlex.quote("model.path=/a.onnx,'/b,c.onnx'") + " model.calib_data=d")
    ]
    assert paths == ["/a.onnx", "/b,c.onnx"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+calib.alg=minmax", "calib.alg is not a setting. Did you mean calib.algo?"),
        ("algo=minmax", "Did you mean calib.algo?"),
        ("calib.alg=null", "Did you mean calib.algo?"),
        ("hydrate=1", "hydrate is not a setting"),
        ("calib.algo=banana", "calib.algo=banana is not one of"),
        ("calib.algo=minmax,Entropy2", "Did you mean entropy2?"),
        ("calib.algo=[minmax,mse]", "write -m calib.algo=minmax,mse"),
        ("calib.algo=minmax, mse", "cannot read calib.algo=minmax,"),
        ("calib.algo = mse", "is not key=value"),
        ("=3", "is not key=value"),
        ("calib=mse calib.size=3", "calib is a group of settings"),
        ("calib.size=0", "calib.size=0: expected an integer >= 1"),
        ("calib.size=1.5", "expected an integer"),
        ("calib.size=true", "expected an integer"),
        ("calib.size=", "calib.size has an empty value"),
        ("calib.size=???", "calib.size is not set"),
        ("calib.seed=range(5,1)", "no values to sweep"),
        ("calib.seed=range(1,5,0)", "calib.seed"),
        ("calib.seed=range(1000000000000)", "more than 100,000 trials"),
        ("max_drop=interval(0,1)", "no values to sweep"),
        ("timeout=inf", "expected a finite number"),
        ("preprocess.mean=[0,nan,0]", "expected a finite number"),
        ("preprocess.mean=[1,2]", "has 2 values, but color=rgb needs 3"),
        ("preprocess.mean=104,117,123", "write 'model.preprocess.mean=[104,117,123]'"),
        ("calib.cache_version=8", "such as 8.6.1"),
        ("tensorrt.tactic_sources=[cublas,cudn]", "Did you mean cudnn?"),
        ("model=digit", "Did you mean digits?"),
        ("model=net.onnx", "write model.path=net.onnx"),
        ("model=custom", "model.path is not set"),
        ("model=null", "model.path is not set"),
        ("model.path=net.onnx", "model.calib_data is not set"),
        ("'model=glob(x*)'", "no values to sweep"),
        ("preprocess=imagnet", "Did you mean imagenet?"),
        ("+sweep=/somewhere/mine.yaml", "with --config-dir DIR"),
        ("model.shapes.x={min:[1],max:[2],otp:[1]}", "model.shapes.x.otp is not a setting"),
        ("model.shapes.x.min=[1]", "model.shapes takes"),
        ("model.shapes.x={min:[3],max:[2]}", "min <= opt <= max"),
        ("batch_size=3 model.shapes.x={min:[1],max:[2]}", "batch_size=3 is outside"),
        ("calib.algo=legacy", "Add calib.native=true"),
        ("calib.algo=minmax,mse calib.native=true", "TensorRT has no mse calibrator"),
        ("calib.cache=a calib.native=true", "conflicts with"),
        ("jobs=1,2", "applies to the whole sweep"),
        ("hydra/launcher=joblib", "Use executor="),
        ("'model.name=${nothing}'", "'nothing' not found"),
        ("'model.name=${oc.env:UNSET_NAME}'", "UNSET_NAME"),
    ],
)
def test_invalid_override_raises_short_config_error(compose_trials, line, message):
    with pytest.raises(ConfigError) as raised:
        compose_trials(line)
    assert message in str(raised.value)
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("calib: {cache_version: 10.10}", "Put it in quotes"),
        ("repair: off", "YAML reads on, off"),
        ("calib: {algos: [mse]}", "Did you mean calib.algo?"),
        ("calib:\n  size: ???", "calib.size is not set"),
        ("batch_size: []", "lists no values"),
        ("", "s.yaml is empty"),
        ("calib:\n\tsize: 1", "line 2"),
        ("batch_size: 1\nbatch_size: 2", "duplicate key"),
        ("- batch_size: 1", "'setting: [values]'"),
        ("batch_size=1,2", "batch_size=1,2 is not a setting"),
        ("12", "int"),
        ("model: [digits, digit]", "Did you mean digits?"),
        ("# @package _global_\nbatch_size: [1, 2]", "batch_size takes one value"),
        ("model.name: é".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_sweep_file_raises_config_error(compose_trials, text, message):
    with pytest.raises(ConfigError) as raised:
        compose_trials("+sweep=s", {"sweep/s.yaml": text})
    assert message in str(raised.value)


def test_yml_suffix_error_suggests_renaming(compose_trials):
    with pytest.raises(ConfigError, match=r"rename m\.yml"):
        compose_trials("model=m", {"model/m.yml": MODEL_FILE})


def test_interpolations_are_resolved_per_trial(compose_trials):
    files = {"model/a.yaml": MODEL_FILE + "name: n${batch_size}-${..calib.seed}\neval_size: ${.ignore_index}"}
    trials = compose_trials("model=a batch_size=1,2 calib.seed=3,4", files)
    assert [trial.model.name for trial in trials] == ["n1-3", "n1-4", "n2-3", "n2-4"]
    assert trials[0].model.eval_size == 255


def test_trial_limit_is_checked_before_composing_trials(compose_trials):
    with pytest.raises(ConfigError, match="more than 100,000 trials"):
        compose_trials("preprocess=unit,yolo calib.seed=range(60000) calib.algo=banana")


def test_trial_name_distinguishes_calibration_and_engine_batch_sizes(compose_trials):
    trials = [
        ResolvedTrialConfig(**vars(trial)) for trial in compose_trials("batch_size=1,2 calib.batch_size=4,8")
    ]
    name = format_trial_name(trials[0], find_swept_keys(trials)["digits"], repaired=False)
    assert sorted(name.split()[2:]) == ["batch_size=1", "calib.batch_size=4"]


def test_model_name_outside_defaults_list_error_shows_syntax(compose_trials):
    with pytest.raises(ConfigError, match=r"defaults: \[\{model: m\}\]"):
        compose_trials("", {"config.yaml": "model: m", "model/m.yaml": MODEL_FILE})


@pytest.mark.parametrize(
    ("mapping", "line"),
    [
        ({"calib.algo": ["minmax", "mse"], "jobs": 2}, "calib.algo=minmax,mse jobs=2"),
        ({"calib": {"seed": range(2), "size": (8, 16)}}, "calib.seed=0,1 calib.size=8,16"),
        ({"batch_size": "range(1,3)", "max_drop": 1e-7}, "batch_size=1,2 max_drop=1e-7"),
        ({"batch_size": np.array([1, 2]), "max_drop": np.float32(2)}, "batch_size=1,2 max_drop=2"),
        ({"model.path": Path("net.onnx"), "model.calib_data": "images"}, INLINE_MODEL),
        ({"model": [{"path": "net.onnx", "calib_data": "images"}]}, INLINE_MODEL),
        ({"preprocess": "unit", "preprocess.mean": [1, 2, 3]}, "preprocess=unit preprocess.mean=[1,2,3]"),
        ({"model.keep_float": [[], ["a b"]]}, "\"model.keep_float=[],['a b']\""),
        ({"model.name": "a, é", "model.eval_data": None}, "\"model.name='a, é'\" model.eval_data=null"),
        ({"model.name": "n${batch_size}", "batch_size": 3}, "model.name=n3 batch_size=3"),
        ({"model.shapes": {"x:0": {"min": [1], "max": [2]}}}, "model.shapes.x:0={min:[1],max:[2]}"),
        ({"sweep": "nightly", "latency.fresh": False}, "+sweep=nightly latency.fresh=false"),
    ],
)
def test_mapping_is_equivalent_to_command_line(compose_config, mapping, line):
    assert compose_sweep(mapping) == compose_config(line)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("calib.algo=mse", "expected a list of 'key=value' strings"),
        ([("calib.algo", "mse")], "expected a list of 'key=value' strings"),
        ({"calib.algo": []}, "lists no values"),
        ({"calib.algo": {"mse", "minmax"}}, "calib.algo: expected .*, got set"),
        ({"calib.cache_version": 10.10}, "expected a string, got 10.1"),
        ({"trials": 3}, "trials is not a setting"),
    ],
)
def test_invalid_python_overrides_raise_config_error(overrides, message):
    with pytest.raises(ConfigError, match=message):
        compose_sweep(overrides)
