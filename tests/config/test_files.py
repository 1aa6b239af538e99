"""The forms in which config files are saved, and the limits on them."""

from importlib import metadata

import pytest
import yaml

from orchestrator.config.compose import compose_sweep
from orchestrator.config.yaml_files import load_yaml
from orchestrator.errors import ConfigError
from orchestrator.limits import MAX_YAML_BYTES

ROOT_FILE = "defaults: [model: digits, _self_]\n"


def format_levels(first_line, template, count):
    """Return `first_line` and `count` lines, each of which refers to the one before."""
    return "\n".join([first_line, *(template.format(n=n + 1, previous=n) for n in range(count))])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_package_header_is_read_after_byte_order_mark(compose_trials, encoding):
    text = "# @package _global_\r\nmodel.name: é\r\n---\r\n"
    assert compose_trials("+run=r", {"run/r.yaml": text.encode(encoding)})[0].model.name == "é"


@pytest.mark.parametrize(
    ("line", "name"),
    [("", "config.yml"), ("+sweep=nightly", "sweep/nightly.YAML"), ("model=glob(*)", "model/a.yml")],
)
def test_file_with_other_suffix_is_not_silently_ignored(compose_trials, line, name):
    with pytest.raises(ConfigError, match=f"rename .*{name}"):
        compose_trials(line, {name: "max_drop: 2"})


def test_path_matches_file_in_other_unicode_normal_form(compose_trials, tmp_path):
    (path := tmp_path / "donn\u00e9es").mkdir()
    assert compose_trials("model.calib_data=donne\u0301es")[0].model.calib_data == str(path)


def test_anchors_and_merge_keys_are_expanded(compose_trials):
    text = "model:\n- &a {path: /a, calib_data: /data}\n- {<<: *a, path: /b}"
    models = [trial.model for trial in compose_trials("+sweep=s", {"sweep/s.yaml": text})]
    assert [(model.path, model.calib_data) for model in models] == [("/a", "/data"), ("/b", "/data")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("calib.size: 1\ncalib: {size: 2}", "line 3: duplicate key calib.size, set on line 2"),
        ("max_drop: 1\n---\nmax_drop: 2", "line 4: expected one YAML document"),
        ('model.path: "C:\\models\\net.onnx"', "line 2: .*single quotes"),
        (
            format_levels("a0: &a0 [x]", "a{n}: &a{n} [" + "*a{previous}," * 9 + "]", 12),
            "limit of 20,000 values",
        ),
        (
            format_levels("a0: &a0 {k: x}", "a{n}: &a{n} {{<<: [" + "*a{previous}," * 9 + "]}}", 12),
            "limit of",
        ),
        (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 60}]", "1,048,576 characters"),
        ("max_drop:\xa01\njobs: 2", "line 2: replace the no-break space"),
        ("model.name: ${a${a{}}", "model.name: invalid interpolation"),
        ("a: &a [*a]", r"line 2: the alias \*a is inside its own anchor"),
        ("a: " + "[" * 300 + "]" * 300, "line 2: the nesting exceeds 32 levels"),
        (format_levels("a0: &a0 [x]", "a{n}: &a{n} [*a{previous}]", 40), "the nesting exceeds 32 levels"),
        ("#" * MAX_YAML_BYTES, "more than 1,048,576 bytes"),
        (format_levels("a0: " + "x" * 9999, "a{n}: ${{a{previous}}}${{a{previous}}}", 25), "interpolations"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_is_rejected_with_its_cause(compose_trials, text, message):
    with pytest.raises(ConfigError, match=message):
        compose_trials("", {"config.yaml": ROOT_FILE + text})


@pytest.mark.parametrize(
    "template",
    [
        pytest.param(
            "a{n}: ${{a{previous}}}${{a{previous}}}",
            marks=pytest.mark.skipif(
                not metadata.version("omegaconf").startswith("2.3"),
                reason="later versions cache results, so the reads do not double",
            ),
        ),
        "a{n}: ['${{a{previous}}}', '${{oc.select:a{previous}}}']",
    ],
)
def test_interpolations_that_double_the_reads_are_rejected(compose_trials, monkeypatch, template):
    monkeypatch.setattr("orchestrator.config.interpolation.MAX_INTERPOLATION_READS", 1000)
    with pytest.raises(ConfigError, match="interpolations of one trial exceed the limit of 1,000 reads"):
        compose_trials("", {"config.yaml": ROOT_FILE + format_levels("a0: ''", template, 25)})


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("calib.seed=shuffle(range(1000000000))", "more than 100,000 trials"),
        ("max_drop=sort(shuffle(range(0,1,1e-12)))", "more than 100,000 trials"),
        ("model.keep_float=" + "[" * 300 + "]" * 300, "the nesting exceeds 32 levels"),
        ("model.metric" + ".a" * 2000 + "=1", "the nesting exceeds 32 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_oversized_override_is_rejected(argument, message):
    with pytest.raises(ConfigError, match=message):
        compose_sweep([argument])


def test_defaults_lists_that_multiply_are_rejected(compose_trials):
    files = {f"l{n}.yaml": f"defaults: [/l{n + 1}@a, /l{n + 1}@b]" for n in range(20)}
    with pytest.raises(ConfigError, match="defaults lists exceed the limit"):
        compose_trials("", files | {"l20.yaml": "a: 1", "config.yaml": "defaults: [l0]"})


def test_mapping_that_contains_itself_is_rejected():
    overrides = {}
    overrides["model"] = overrides
    with pytest.raises(ConfigError, match="the nesting exceeds"):
        compose_sweep(overrides)


def test_load_yaml_applies_limits_and_loader(tmp_path):
    assert load_yaml("names: [no, 016]", tmp_path, yaml.BaseLoader) == {"names": ["no", "016"]}
    with pytest.raises(ConfigError, match="inside its own anchor"):
        load_yaml("&a [*a]", tmp_path)
