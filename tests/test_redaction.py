import io
import json
import pickle
from urllib.parse import quote

import msgspec
import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.redaction import (
    copy_redacted_lines,
    extract_secrets,
    redact_error,
    redact_text,
    redact_uris,
    restore_secrets,
    use_secrets,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:pw@host:5000/mlflow", "https://***@host:5000/mlflow"),
        ("https://token@host", "https://***@host"),
        ("https://me@corp.example:p@ss@host", "https://***@host"),
        ("postgresql+psycopg2://me:a/b?c=d e@f g@host/db", "postgresql+psycopg2://***"),
        ("postgresql://me:12/3 4@host/db", "postgresql://***@host/db"),
        ("postgresql://host/db?sslmode=require&pass=a b", "postgresql://host/db?sslmode=require&pass=***"),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme;PWD=pw", "mssql+pyodbc:///?odbc_connect=***"),
        ("http://host/?jwt=a.b.c&bare", "http://host/?jwt=***&***"),
        ("http://host:5000?token=a@b", "http://***"),
        ("++mlflow.tracking_uri='mysql://me:a b@host'", "++mlflow.tracking_uri='mysql://***@host'"),
        ("cannot read 'uri=mysql://me:a b@host': no", "cannot read 'uri=mysql://***@host': no"),
        (
            "to http://a:b@one or http://c:d@two, by me@home",
            "to http://***@one or http://***@two, by me@home",
        ),
    ],
)
def test_redact_uris_masks_credentials(text, expected):
    assert redact_uris(text) == expected
    assert redact_uris(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "model.path=/home/me@corp/net@2x.onnx",
        "sqlite:////home/me@corp/runs:1@a/mlflow.db",
        "file:///data/@eaDir/a.png",
        "https://host/@team/mlflow",
        "s3://bucket/images/logo@2x.png",
        "/data/what?key=1&token=2.png",
        "see http://host:5000 or write to me@home",
        "mAP@0.5",
        "",
    ],
)
def test_redact_uris_keeps_text_without_credentials(text):
    assert redact_uris(text) == text


@pytest.mark.parametrize(
    ("uri", "message", "expected"),
    [
        ("http://me:Sesame/x@host", "Failed to parse me:sesame in time", "Failed to parse ***:*** in time"),
        ("mysql://me:p@ss@db/runs", 'no host "ss@db" for this class', 'no host "***@db" for this class'),
        ("http://host?t=a%2Bb", "url: /?t=a+b/api failed", "url: /?t=***/api failed"),
    ],
)
def test_redact_error_masks_quoted_fragments_of_secrets(uri, message, expected):
    assert redact_error(message, uri) == expected


@pytest.mark.parametrize("spell", [str, str.strip, repr, json.dumps, quote, lambda text: repr(text.encode())])
def test_redact_text_masks_environment_secret_in_any_spelling(monkeypatch, spell):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", secret := "tulip+é/4821\\marble\r")
    for text in (redact_text(f"Bearer {spell(secret)}"), redact_error(spell(secret), "http://server")):
        assert "tulip" not in text
        assert "marble" not in text


@pytest.mark.parametrize("url", ["https://h.invalid:8443/a", "https://h.invalid/a?key=1"])
@pytest.mark.parametrize("secret", ["Summer@Vault2027xyz", "Summer&mode=Vault2027xyz"])
def test_secret_that_overlaps_a_uri_is_masked_entirely(monkeypatch, url, secret):
    monkeypatch.setenv("DB_PASSWORD", secret)
    message, log = repr({"url": url, "password": secret}), io.BytesIO()
    copy_redacted_lines(io.BytesIO(message.encode()), log)
    for text in (redact_text(message), redact_error(message, url), log.getvalue().decode()):
        assert "Summer" not in text
        assert "Vault" not in text


def test_redact_text_keeps_ordinary_variables(monkeypatch, tmp_path):
    variables = {"TOKENIZER": "bert-base-cased", "SECRETS_DIR": "private-files", "CREDENTIALS": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redact_text(text := " ".join(variables.values())) == text


def test_secrets_are_redacted_only_while_in_use():
    with use_secrets({"first line of a key\nsecond line": "", "pin1": ""}):
        log = io.BytesIO()
        copy_redacted_lines(io.BytesIO(b"\xff first line of a key\nsecond line\npin1 spin12"), log)
    assert log.getvalue() == b"\xff ***\n***\n*** spin12"
    assert redact_text("pin1") == "pin1"


@pytest.mark.parametrize("serialize", [pickle.dumps, msgspec.json.encode])
def test_extracted_secrets_are_restored_from_the_environment(monkeypatch, serialize):
    monkeypatch.setattr("orchestrator.redaction._registered_secrets", {})
    data = serialize({"token": (secret := 'tulip"é\r')})
    with use_secrets({secret: "TOKEN", "unrelated-secret": ""}):
        public_data, environment = extract_secrets(data)
    assert b"tulip" not in public_data
    assert "unrelated" not in str(environment)
    with pytest.raises(OrchestratorError, match="did not reach its process"):
        restore_secrets(public_data, {})
    assert restore_secrets(public_data, environment) == data
    assert "tulip" not in redact_text(secret)
