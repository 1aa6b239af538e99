"""Which values of a config are secrets, and what is saved in their place."""

import shlex
from dataclasses import replace

import pytest

from orchestrator.config.secrets import protect_secrets
from orchestrator.config.serialization import (
    PROGRAM,
    format_command,
    format_yaml,
    join_command,
    to_parameters,
)
from orchestrator.errors import ConfigError
from orchestrator.redaction import redact_text, use_secrets

SECRET = "tulip-4821-marble"
METRIC = "backend=simulate model.metric._target_=json.loads"


def format_public_forms(config, line):
    with use_secrets(config.secrets):
        (trial,) = config.trials
        sweep_command = join_command(shlex.split(line))
        return [format_command(trial), format_yaml(trial, config), repr(to_parameters(trial)), sweep_command]


@pytest.mark.parametrize(
    ("name", "value", "argument"),
    [
        ("TOKEN", SECRET, "model.metric.token=${oc.env:TOKEN}"),
        ("TOKEN", f"{SECRET}\r", "model.metric.token=${oc.env:TOKEN}"),
        ("TOKEN", f"'{SECRET}\"\\,", "model.metric.header=Bearer ${oc.env:TOKEN}"),
        ("ANYTHING", SECRET, "model.metric.options=[{value:${oc.env:ANYTHING}}]"),
        ("DB_PASSWORD", "482193", "model.metric.pin=${oc.env:DB_PASSWORD}"),
        ("ANYTHING", SECRET, "model.metric.database=postgresql://reader:${oc.env:ANYTHING}@db/x"),
        ("ANYTHING", SECRET, "model.metric.url=https://db/x?signature=${oc.env:ANYTHING}"),
        ("DATABASE", f"postgresql://reader:{SECRET}@db/x", "model.metric.database=${oc.env:DATABASE}"),
        ("API_KEY", SECRET, "model.eval_data=/mnt/${oc.env:API_KEY}/eval.npz"),
        ("ANYTHING", SECRET, "model.metric.database=host=h password=${oc.env:ANYTHING} port=1"),
        ("ANYTHING", SECRET, "model.metric.database=jdbc:sqlserver://h;password=${oc.env:ANYTHING};user=u"),
        ("ANYTHING", SECRET, "model.metric.header=Authorization: Bearer ${oc.env:ANYTHING}"),
        ("ANYTHING", SECRET, "model.metric.credentials.key=${oc.env:ANYTHING}"),
        ("API_KEY", SECRET, "model.name=net-${oc.env:API_KEY}"),
        ("ANYTHING", "hf_" + "Ab1" * 11, "model.keep_float=[head,${oc.env:ANYTHING}]"),
    ],
)
def test_interpolation_is_saved_and_repeats_the_trial(compose_config, monkeypatch, name, value, argument):
    monkeypatch.setenv(name, value)
    config = compose_config(line := f"{METRIC} {shlex.quote(argument)}")
    command, config_text, *_ = public_forms = format_public_forms(config, line)
    for text in public_forms:
        assert f"${{oc.env:{name}}}" in text
        assert (SECRET if SECRET in value else value) not in text
    assert compose_config(command.removeprefix(PROGRAM)) == config
    assert compose_config("", {"config.yaml": config_text}) == config


@pytest.mark.parametrize(
    "arguments",
    [
        f"model.metric.database=postgresql://reader:{SECRET}@db/x",
        f"model.metric.password={SECRET}",
        f"model.metric={{api_key:{SECRET}}}",
        f"model.metric.token=${{oc.env:UNSET_TOKEN,{SECRET}}}",
        f"password={SECRET} mlflow.tracking_uri=https://reader:${{password}}@server",
        f"word={SECRET} mlflow.tracking_uri=https://reader:${{word}}@server",
        f"user={SECRET} mlflow.tracking_uri=https://${{user}}:12@server",
        f"cluster.address=ray://{SECRET}@head:10001",
        f"mlflow.experiment=https://reader:{SECRET}@server",
        f"model.text.tokenizer=https://reader:{SECRET}@server",
    ],
)
def test_literal_secret_is_masked(compose_config, arguments):
    public_forms = format_public_forms(compose_config(line := f"{METRIC} {arguments}"), line)
    assert SECRET not in "".join(public_forms)
    assert "***" in public_forms[-1]


@pytest.mark.parametrize(
    ("key", "template", "secret"),
    [
        ("database", "jdbc:sqlserver://h;user=u;password=SECRET", SECRET),
        ("database", "host=h password=SECRET dbname=d", SECRET),
        ("database", "host=h password = 'SECRET'", f"a b={SECRET}"),
        ("database", "Server=h;Pwd=SECRET;User Id=u", f"a; {SECRET}"),
        ("database", "Server=h;PWD={SECRET};UID=u", f"a;b={SECRET}"),
        ("header", "Authorization: SECRET", f"Basic {SECRET}"),
        ("login", "SECRET", "hf_" + "Ab1" * 11),
        ("header", "Bearer SECRET", "hf_" + "Ab1" * 11),
        ("credentials.key", "SECRET", SECRET),
    ],
)
def test_literal_credential_is_masked_and_required_again(compose_config, key, template, secret):
    argument = shlex.quote(f"model.metric.{key}={template.replace('SECRET', secret)}")
    config = compose_config(line := f"{METRIC} {argument}")
    command, config_text, *_ = public_forms = format_public_forms(config, line)
    assert secret[-8:] not in "".join(public_forms)
    with use_secrets(config.secrets):
        assert redact_text(f"rejected {secret}") == "rejected ***"
    for arguments, files in ((command.removeprefix(PROGRAM), None), ("", {"config.yaml": config_text})):
        with pytest.raises(ConfigError, match=rf"model.metric.{key}: \*\*\* replaces a secret"):
            compose_config(arguments, files)
        assert compose_config(f"{arguments} {argument}", files) == config


@pytest.mark.parametrize(
    "argument",
    [
        "url=https://data.invalid/set?split=validation&revision=main",
        "database=host=h user=u auth=none",
        "options=pad_token=PAD max_tokens=128",
        "network=mask-0123456789abcdef01",
        "credentials.region=eu-west-1",
        "pattern=**/*.wav",
    ],
)
def test_ordinary_plugin_argument_is_repeatable(compose_config, argument):
    config = compose_config(line := f"{METRIC} 'model.metric.{argument}'")
    command, *_ = public_forms = format_public_forms(config, line)
    assert "***" not in "".join(public_forms)
    assert compose_config(command.removeprefix(PROGRAM)) == config


def test_mask_is_accepted_only_from_the_environment(compose_config, monkeypatch):
    with pytest.raises(ConfigError, match=r"model\.metric\.separator: "):
        compose_config(f"{METRIC} word=*** model.metric.separator=${{word}}")
    monkeypatch.setenv("SEPARATOR", "***")
    config = compose_config(f"{METRIC} model.metric.separator=${{oc.env:SEPARATOR}}")
    assert config.trials[0].model.metric["separator"] == "***"


def test_uri_error_masks_all_of_a_password_with_at_sign(compose_config, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", f"Summer@{SECRET}")
    with pytest.raises(ConfigError, match="is a URI") as raised:
        compose_config("model.eval_data=https://h.invalid:8443/${oc.env:DB_PASSWORD}")
    assert SECRET not in str(raised.value)


def test_ordinary_variables_are_saved_by_value(compose_config, monkeypatch, tmp_path):
    variables = {"DATA": str(tmp_path), "MODEL_KEY": "resnet50_v2", "RATE": "16000", "TOKENIZER": "bert-base"}
    templates = {
        "model.path": "{DATA}/{MODEL_KEY}.onnx",
        "model.calib_data": "{DATA}/images",
        "model.name": "{MODEL_KEY}-{TOKENIZER}",
        "model.metric.root": "{DATA}",
        "model.metric.rate": "{RATE}",
        "model.metric.network": "{MODEL_KEY}",
        "model.metric.pad_token": "PAD",
        "output_dir": "{DATA}/out",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    line = " ".join([METRIC, *(f"{key}={text}" for key, text in templates.items())])
    config = compose_config(line.format(**{name: f"${{oc.env:{name}}}" for name in variables}))
    literal_config = compose_config(line.format(**variables))
    assert config == literal_config
    assert format_public_forms(config, "") == format_public_forms(literal_config, "")
    assert "***" not in "".join(format_public_forms(config, line))


def test_short_password_leaves_paths_and_names_unchanged(compose_config):
    line = "model.path=/data/net.onnx model.calib_data=/data model.name=data mlflow.tracking_uri=mysql://a:data@db"
    config = compose_config(line)
    command, config_text, *_ = format_public_forms(config, line)
    assert "***" not in command
    assert "mysql://***@db" in config_text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("output_dir=out/${oc.env:TOKEN}", "output_dir=.* contains a secret"),
        ("executor=slurm cluster.account=${oc.env:TOKEN}", "cluster.account=.* contains a secret"),
        (f"model.eval_data=s3://reader:{SECRET}x@bucket/a", "a local path is expected"),
        ("calib.size=${oc.env:TOKEN}", r"calib.size=\*\*\*: expected an integer"),
        ("calib.algo=${oc.env:TOKEN}", "is not one of"),
        (f'"model.metric.password=[{SECRET}x"', "cannot read"),
    ],
)
def test_config_error_contains_no_secret(compose_config, monkeypatch, arguments, message):
    monkeypatch.setenv("TOKEN", SECRET[:7])  # too short to be recognized without its interpolation
    if "contains a secret" in message:
        monkeypatch.setenv("TOKEN", SECRET)
    with pytest.raises(ConfigError, match=message) as raised:
        compose_config(arguments)
    assert SECRET[:7] not in str(raised.value)


def test_secret_in_modified_config_is_found(compose_config):
    config = compose_config(METRIC)
    model = replace(config.trials[0].model, metric={"_target_": "json.loads", "password": SECRET})
    assert SECRET in protect_secrets(replace(config, trials=[replace(config.trials[0], model=model)])).secrets


def test_masked_tracking_uri_takes_credentials_from_environment(compose_config, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"https://reader:{SECRET}@server")
    assert compose_config("mlflow.tracking_uri=https://***@server").mlflow.tracking_uri == uri
    assert compose_config("mlflow.tracking_uri=https://***@other").mlflow.tracking_uri != uri
