"""Decimal commas, thousands separators and leading zeros, and properties of the override parser."""

import random
import shlex

import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.config.overrides import parse_override, to_arguments
from orchestrator.config.serialization import format_override_value
from orchestrator.config.settings import to_settings
from orchestrator.errors import ConfigError

FLOAT_KEYS = ["max_drop", "min_agreement", "calib.percentile", "gates.accuracy_points", "latency.seconds"]
COUNT_KEYS = ["calib.size", "model.eval_size"]
ROOT_FILE = "defaults: [model: digits, _self_]\n"


def parse_values(key, text):
    return parse_override(f"{key}={text}", lambda _: [])[1]


@pytest.fixture(params=["command line", "sweep file", "sweeper params"])
def compose_values(request, compose_trials):
    """A function that returns the values of `key` in the trials of `key=text`, typed in one of three ways."""

    def compose_text(key, text):
        if request.param == "command line":
            trials = compose_trials(shlex.quote(f"{key}={text}"))
        elif request.param == "sweep file":
            trials = compose_trials("+sweep=s", {"sweep/s.yaml": f"{key}: {text}"})
        else:
            params = f"hydra.sweeper.params.{key}".replace(".", ": {", 3) + f": '{text}'" + "}" * 3
            trials = compose_trials("", {"config.yaml": ROOT_FILE + params})
        return [to_settings(trial)[key] for trial in trials]

    return compose_text


@pytest.mark.parametrize(
    ("key", "text", "number"),
    [
        ("max_drop", "0,5", "0.5"),
        ("min_agreement", "99,5", "99.5"),
        ("model.eval_size", "1,200", "1200"),
        ("calib.size", "1.000", "1000"),
    ],
)
def test_number_with_separator_is_rejected_with_its_plain_form(compose_values, key, text, number):
    with pytest.raises(ConfigError, match=f"{key}={text} is ambiguous.*write {number}"):
        compose_values(key, text)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("max_drop", "0.5,1", [0.5, 1]),
        ("calib.size", "128,512", [128, 512]),
        ("batch_size", "016,032", [16, 32]),
        ("max_drop", "choice(0,5)", [0, 5]),
    ],
)
def test_sweep_is_read_from_every_source(compose_values, key, text, expected):
    assert compose_values(key, text) == expected


@pytest.mark.parametrize(
    "argument",
    [
        "calib.seed=0,1", "calib.seed=1,123", "batch_size=1,32", "batch_size=1,128", "calib.size=50,100",
        "calib.size=512,128", "calib.size=8,256,512", "calib.size=32,100,500", "max_drop=1,2,5",
        "calib.percentile=99.999,100", "calib.percentile=99,99.9", "preprocess.size=224,256",
    ],
)  # fmt: skip
def test_ordinary_sweep_is_not_rejected(argument):
    key, text = argument.split("=")
    assert parse_values(key, text) == [float(part) for part in text.split(",")]


@pytest.mark.parametrize(
    "argument",
    [
        "calib.size=10,000", "calib.size=1,024", "calib.size=1,256", "calib.size=65,536",
        "calib.size=1,00,000",
        "calib.size=12,500", "timeout=3,600", "timeout=1,800.5", "timeout=1.800,5", "max_drop=0,5,1",
        "max_drop=0,5,1,5", "preprocess.std=0,226", "tensorrt.workspace_mb=4,096",
    ],
)  # fmt: skip
def test_ambiguous_override_is_rejected(argument):
    with pytest.raises(ConfigError, match="is ambiguous"):
        parse_values(*argument.split("="))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sweep/s.yaml", "max_drop: [0,5]"),
        ("sweep/s.yaml", "max_drop: [0,5, 1,5]"),
        ("sweep/s.yaml", "max_drop: 0,5, 1"),
        ("sweep/s.yaml", "calib: {size: [512, 1,000]}"),
        ("sweep/s.yaml", "max_drop:\n  [1,5]"),
        ("sweep/s.yaml", "model: [{path: a, calib_data: b, eval_size: 1,200}]"),
        ("model/digits.yaml", "eval_size: 2.000"),
        ("model/digits.yaml", "metric: {_target_: json.loads, threshold: 0,5}"),
        ("config.yaml", "max_drop: 0,5"),
    ],
)
def test_separator_in_file_is_rejected_with_its_line(compose_trials, name, text):
    with pytest.raises(ConfigError, match=rf"{name}, line \d: .*(is ambiguous|with a point)"):
        compose_trials("+sweep=s", {"sweep/s.yaml": "batch_size: 1", name: text})


def test_lists_in_file_are_read_as_written(compose_trials):
    text = (
        "max_drop: [1,2]\nbatch_size: [016, 08]\npreprocess.size: [1,200]\npreprocess.mean: [010, 0.5, 1e1]"
    )
    trials = compose_trials("+sweep=s", {"sweep/s.yaml": f"{text}\nmodel.name: 007"})
    assert [(trial.max_drop, trial.batch_size) for trial in trials] == [(1, 16), (1, 8), (2, 16), (2, 8)]
    model = trials[0].model
    assert (model.name, model.preprocess.size, model.preprocess.mean) == ("007", [1, 200], [10, 0.5, 10])


def test_time_of_day_is_not_read_as_base_60(compose_config):
    with pytest.raises(ConfigError, match=r"cluster\.minutes=1:30:00: expected an integer"):
        compose_config("", {"config.yaml": f"{ROOT_FILE}cluster.minutes: 1:30:00"})


def test_list_in_mapping_is_always_a_sweep():
    trials = compose_sweep({"max_drop": [0, 5], "model.eval_size": [1, 200]}).trials
    assert {(trial.max_drop, trial.model.eval_size) for trial in trials} == {
        (0, 1),
        (0, 200),
        (5, 1),
        (5, 200),
    }


@pytest.mark.parametrize("seed", range(3))
def test_number_with_separators_never_becomes_a_sweep(seed):
    generator = random.Random(seed)
    for _ in range(300):
        decimal = f"{generator.uniform(0, 100):.{generator.randint(1, 4)}f}".replace(".", ",")
        count = generator.choice(
            [
                generator.randrange(1000, 10_000),
                1000 * generator.randint(1, 5000),
                2 ** generator.randint(10, 22),
            ]
        )
        for key, text in [
            (generator.choice(FLOAT_KEYS), decimal),
            (generator.choice(COUNT_KEYS), f"{count:,}"),
        ]:
            if text in ("8,128", "8,256", "8,512"):  # documented as sweeps of powers of two
                continue
            with pytest.raises(ConfigError, match="is ambiguous"):
                parse_values(key, text)


@pytest.mark.parametrize("seed", range(3))
def test_formatted_values_parse_to_themselves(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = random.Random(seed)
    factories = {
        "max_drop": lambda: generator.choice([generator.randint(0, 100), round(generator.uniform(0, 5), 3)]),
        "calib.size": lambda: generator.choice([generator.randint(1, 999), 2 ** generator.randint(0, 12)]),
        "model.name": lambda: "".join(
            generator.choices("ab01,.é =:'\"\\[](){}#*", k=generator.randint(1, 8))
        ),
    }
    for _ in range(40):
        for key, create_value in factories.items():
            values = [create_value() for _ in range(generator.randint(1, 4))]
            (argument,) = to_arguments({key: values})
            assert parse_override(argument, lambda _: []) == (key, values), argument
        names = [factories["model.name"]() for _ in range(generator.randint(0, 3))]
        assert parse_values("model.keep_float", format_override_value(names)) == [names]


@pytest.mark.parametrize("seed", range(3))
def test_arbitrary_text_gives_values_or_config_error(seed):
    generator = random.Random(seed)
    tokens = [
        *"0159,,..-e_ []{}()'\"\\:$",
        "range(",
        "shuffle(",
        "sort(",
        "choice(",
        "int(",
        "null",
        "²",
        "\u0661",
    ]
    for _ in range(200):
        key = generator.choice([*FLOAT_KEYS, *COUNT_KEYS, "model.name", "model.table.label_column"])
        text = "".join(generator.choices(tokens, k=generator.randint(0, 7)))
        try:
            values = parse_values(key, text)
        except ConfigError:
            continue
        assert values, (key, text)


@pytest.mark.parametrize(
    ("key", "text"), [("max_drop", "0,5"), ("model.eval_size", "1.000"), ("model.eval_size", "1,200")]
)
@pytest.mark.parametrize(
    ("line", "files", "location"),
    [
        ("+sweep=s", {"sweep/s.yaml": "x: TEXT\nKEY: ${x}"}, "s.yaml, line 1"),
        ("KEY=${y}", {"config.yaml": ROOT_FILE + "x: {z: 'TEXT'}\ny: ${x.z}"}, "config.yaml, line 2"),
        ("x=TEXT KEY=${x}", {}, "command line"),
        ("KEY=${oc.env:NUMBER}", {}, "environment"),
        ("", {"config.yaml": ROOT_FILE + "KEY: ${oc.decode:${oc.env:NUMBER}}"}, "environment"),
    ],
)
def test_interpolated_number_with_separator_is_rejected(
    compose_trials, monkeypatch, key, text, line, files, location
):
    def fill_template(template):
        return template.replace("KEY", key).replace("TEXT", text)

    monkeypatch.setenv("NUMBER", text)
    with pytest.raises(ConfigError, match=f"{location}: {key} reads .*{key}={text} is ambiguous"):
        compose_trials(fill_template(line), {name: fill_template(value) for name, value in files.items()})


@pytest.mark.parametrize(
    ("line", "text", "expected"),
    [("", "0.5,1", [0.5, 1]), ("", "choice(0,5)", [0, 5]), ("", "1.000", [1]), ("x=2", "0,5", [2])],
)
def test_unambiguous_interpolated_number_is_read(compose_trials, line, text, expected):
    trials = compose_trials(f"+sweep=s {line}", {"sweep/s.yaml": f"x: {text}\nmax_drop: ${{x}}"})
    assert [trial.max_drop for trial in trials] == expected


def test_variable_list_in_mapping_is_swept():
    assert [trial.max_drop for trial in compose_sweep({"x": [0, 5], "max_drop": "${x}"}).trials] == [0, 5]
