import pytest

from orchestrator.config.model_source import ModelSource
from orchestrator.config.schema import ConversionConfig, PreprocessConfig
from orchestrator.errors import ModelError
from orchestrator.importing import converters
from orchestrator.importing.converters import ConversionRequest, ConversionResult, Converter


@pytest.fixture
def run_converter(tmp_path, monkeypatch):
    """Register a function as the converter of a new kind, and convert a model of that kind."""

    def register_and_convert(function):
        monkeypatch.setattr(converters, "convert_fake_model", function, raising=False)
        converter = Converter(f"{converters.__name__}:convert_fake_model")
        monkeypatch.setitem(converters.CONVERTERS, "fake", converter)
        return converters.convert_model(
            ConversionRequest(ModelSource("fake"), None, None, ConversionConfig(), None, tmp_path / "m.onnx")
        )

    return register_and_convert


def test_convert_model_reports_preprocessing_and_removes_temp_directory(run_converter):
    temp_directories = []

    def convert(request, temp_directory):
        assert temp_directory.is_dir()
        temp_directories.append(temp_directory)
        return ConversionResult(PreprocessConfig(mean=[1.0, 2.0]), ["A converter's note."])

    assert run_converter(convert).notes == [
        "The model's own preprocessing is resize=stretch crop_fraction=1.0 interpolation=bilinear color=rgb "
        "divisor=1.0 mean=[1.0,2.0] std=1.0.",
        "A converter's note.",
    ]
    assert not temp_directories[0].exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            RuntimeError("first line\nsecond line"),
            "^the model cannot be converted: RuntimeError: first line$",
        ),
        (ModelError("our message"), "^our message$"),
    ],
)
def test_convert_model_raises_model_error_for_any_exception(run_converter, error, message):
    def convert(request, temp_directory):
        raise error

    with pytest.raises(ModelError, match=message):
        run_converter(convert)


def test_converter_versions_include_only_installed_versioned_packages(monkeypatch):
    installed = {"transformers": "5", "torch": "2", "huggingface_hub": "1"}
    monkeypatch.setattr(converters, "get_package_version", installed.get)
    assert converters.get_converter_versions("transformers") == {"transformers": "5", "torch": "2"}
    assert converters.get_converter_versions("hf") == converters.get_converter_versions("caffe") == {}
