"""Each converter on a tiny model, compared with its source framework, and then all of them in a sweep."""

import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image

from benchmarks.models import caffe_nets
from orchestrator.config.model_source import parse_model_source
from orchestrator.config.schema import ConversionConfig, TokenizerConfig
from orchestrator.data.images import decode_image, normalize_pixels, to_batch_layout
from orchestrator.data.text import TextEncoder
from orchestrator.errors import ModelError
from orchestrator.graph.files import load_model
from orchestrator.graph.signature import read_signature
from orchestrator.importing.converters import ConversionRequest, convert_model
from orchestrator.runners.onnxruntime import OnnxRuntimeRunner
from tests.conftest import REPOSITORY_ROOT
from tests.harness import FAST_OVERRIDES, create_runner, run_to_completion
from tests.models import make_model

torch, timm, transformers, tf, _ = (
    pytest.importorskip(name) for name in ("torch", "timm", "transformers", "tensorflow", "tf2onnx")
)

from benchmarks.models import tensorflow_nets  # noqa: E402
from orchestrator.importing import from_timm, from_transformers, pytorch  # noqa: E402

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "plot", "very", "not"]
TINY_ARCHITECTURE = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
COMMIT = "c" * 40


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with the models, in their frameworks' formats, and their data."""
    model_directory, generator = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    torch.manual_seed(0)
    pretrained_config = {
        "input_size": (3, 32, 32),
        "crop_pct": 0.8,
        "interpolation": "bicubic",
        "mean": (0.4, 0.5, 0.6),
    }
    module = timm.create_model("test_resnet", pretrained_cfg_overlay=pretrained_config)
    (model_directory / "timm").mkdir()
    timm.models._hub.save_for_hf(module, model_directory / "timm", safe_serialization=True)

    bert = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **TINY_ARCHITECTURE)
    transformers.BertForSequenceClassification(bert).save_pretrained(model_directory / "bert")
    (model_directory / "bert/vocab.txt").write_text("\n".join(WORDS))  # as in older repositories
    vit = transformers.ViTConfig(image_size=32, patch_size=16, **TINY_ARCHITECTURE)
    transformers.ViTForImageClassification(vit).save_pretrained(model_directory / "vit")
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.8}
    (model_directory / "vit/preprocessor_config.json").write_text(json.dumps(processor))

    (model_directory / "mask_rcnn.pb").write_bytes(tensorflow_nets.make_mask_rcnn().SerializeToString())
    np.save(model_directory / "anchors.npy", tensorflow_nets.make_anchors())
    tensorflow_nets.train_digits_model(epochs=0).export(str(model_directory / "digits"), verbose=False)
    caffe_nets.save_network(model_directory / "faster_rcnn.prototxt", *caffe_nets.make_faster_rcnn())

    (model_directory / "images").mkdir()
    for index in range(8):
        coarse_image = Image.fromarray(generator.integers(0, 256, (5, 6, 3), np.uint8))
        coarse_image.resize((120, 90), Image.Resampling.BICUBIC).save(model_directory / f"images/{index}.png")
    (model_directory / "texts.txt").write_text(
        "\n".join(" ".join(generator.choice(WORDS[5:], length)) for length in range(2, 14))
    )
    return model_directory


def load_first_image(model_directory, preprocess):
    pixels, _ = decode_image(model_directory / "images/0.png", preprocess, 32, 32)
    return normalize_pixels(to_batch_layout(pixels, preprocess), preprocess)


def create_request(path, directory, size=None, **options):
    source = parse_model_source(str(path))
    return ConversionRequest(source, path, None, ConversionConfig(**options), size, directory / "m.onnx")


def convert_and_load(path, directory, size=None, **options):
    """Return the ConversionResult, a runner of the converted model, and its input specs."""
    request = create_request(path, directory, size, **options)
    result = convert_model(request)
    return (
        result,
        OnnxRuntimeRunner(request.output_path),
        read_signature(load_model(request.output_path)).inputs,
    )


def test_timm_conversion_matches_model_and_transform(model_directory, tmp_path):
    result, runner, _ = convert_and_load(model_directory / "timm", tmp_path)
    preprocess = result.preprocess
    assert (preprocess.resize, preprocess.crop_fraction) == ("crop", 0.8)
    assert (preprocess.interpolation, preprocess.mean) == ("bicubic", [0.4, 0.5, 0.6])
    module = timm.create_model(f"local-dir:{model_directory}/timm", pretrained=True).eval()
    x = load_first_image(model_directory, preprocess)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    np.testing.assert_allclose(x[0], transform(Image.open(model_directory / "images/0.png")), atol=1e-5)
    actual = runner.run({"input": x})["logits"]
    np.testing.assert_allclose(actual, module(torch.from_numpy(x)).detach(), atol=1e-4)


def test_transformers_text_classifier_matches_tokenizer_and_logits(model_directory, tmp_path):
    _, runner, input_specs = convert_and_load(model_directory / "bert", tmp_path)
    encoder = TextEncoder(tmp_path / "tokenizer.json", TokenizerConfig(max_length=16), input_specs)
    inputs = encoder(["Not very good", "plot"])
    tokens = transformers.AutoTokenizer.from_pretrained(model_directory / "bert")("Not very good", "plot")
    assert tokens["input_ids"] == [2, 10, 9, 5, 3, 8, 3]
    module = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory / "bert")
    expected = module(**{name: torch.tensor([values]) for name, values in tokens.items()}).logits.detach()
    np.testing.assert_allclose(runner.run(inputs)["logits"], expected, atol=1e-4)


def test_transformers_preprocessing_matches_image_processor(model_directory, tmp_path):
    result, _, input_specs = convert_and_load(model_directory / "vit", tmp_path, size=[48, 64])
    assert input_specs[0].shape == ("batch", 3, 48, 64)
    processor = transformers.AutoImageProcessor.from_pretrained(model_directory / "vit")
    expected = processor(Image.open(model_directory / "images/0.png"), return_tensors="pt")["pixel_values"]
    assert result.preprocess.resize == "crop"
    assert np.abs(load_first_image(model_directory, result.preprocess) - expected.numpy()).mean() < 0.1


@pytest.mark.parametrize(
    ("name", "fraction"), [("CLIP", 1), ("PoolFormer", 0.9), ("Levit", 0.875), ("DeiT", None)]
)
def test_infer_preprocessing_returns_crop_fraction_or_none(tmp_path, name, fraction):
    processor = getattr(transformers, f"{name}ImageProcessor")()
    preprocess = from_transformers.infer_preprocessing(processor, tmp_path)[0].preprocess
    assert (preprocess and preprocess.crop_fraction) == fraction


@pytest.mark.parametrize(
    ("head", "shapes"),
    [
        ("ForMaskedLM", {"last_hidden_state": (1, 6, 16)}),
        ("ForTokenClassification", {"logits": (1, 6, 2)}),
        ("ForQuestionAnswering", {"start_logits": (1, 6), "end_logits": (1, 6)}),
    ],
)
def test_transformers_text_heads_have_expected_outputs(model_directory, tmp_path, head, shapes):
    source = shutil.copytree(model_directory / "bert", tmp_path / "bert")
    config = transformers.BertConfig.from_pretrained(source)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(source)
    _, runner, input_specs = convert_and_load(source, tmp_path)
    actual = runner.run({tensor.name: np.ones((1, 6), np.int64) for tensor in input_specs})
    assert {name: values.shape for name, values in actual.items()} == shapes


def test_transformers_segmenter_has_dynamic_batch_and_stretch_resize(tmp_path):
    architecture = {
        "hidden_sizes": [8] * 4,
        "depths": [1] * 4,
        "num_attention_heads": [1] * 4,
        "decoder_hidden_size": 8,
    }
    module = transformers.SegformerForSemanticSegmentation(
        transformers.SegformerConfig(num_labels=3, **architecture)
    )
    module.save_pretrained(source := tmp_path / "net")
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(source)
    result, runner, _ = convert_and_load(source, tmp_path)
    assert result.preprocess.resize == "stretch"
    logits = runner.run({"pixel_values": np.ones((3, 3, 64, 64), np.float32)})["logits"]
    assert logits.shape == (3, 3, 16, 16)


def test_remote_code_is_not_run_unless_trusted(tmp_path):
    (source := tmp_path / "remote").mkdir()
    (source / "config.json").write_text(
        json.dumps({"model_type": "x", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match=r"model.convert.trust_remote_code=true"):
        convert_and_load(source, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["timm", "bert"])
def test_pickled_object_in_weights_is_not_executed(model_directory, tmp_path, name):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source = shutil.copytree(
        model_directory / name, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.save({"weight": Marker()}, source / "pytorch_model.bin")
    convert = from_transformers.convert_transformers_model if name == "bert" else from_timm.convert_timm_model
    with pytest.raises((RuntimeError, pickle.UnpicklingError), match=r"(?i)weights.only"):
        convert(create_request(source, tmp_path), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_transformers_head_without_weights_is_rejected(model_directory, tmp_path):
    config = shutil.copytree(model_directory / "bert", tmp_path / "bert") / "config.json"
    config.write_text(config.read_text().replace("ForSequenceClassification", "ForQuestionAnswering"))
    with pytest.raises(ModelError, match="no weights for qa_outputs"):
        convert_and_load(tmp_path / "bert", tmp_path)


def test_export_module_rejects_trace_with_constant_batch_size(tmp_path):
    (tmp_path / "temp").mkdir()
    examples = pytorch.generate_image_examples("x", [3])
    with pytest.raises(ModelError, match="differs from PyTorch's"):
        pytorch.export_module(
            torch.nn.ReLU(),
            lambda x: (x * len(x),),
            examples,
            ["y"],
            tmp_path / "m.onnx",
            tmp_path / "temp",
        )


def test_frozen_graph_with_three_inputs_matches_tensorflow(model_directory, tmp_path):
    _, runner, _ = convert_and_load(model_directory / "mask_rcnn.pb", tmp_path)
    inputs = {
        "input_image": np.random.default_rng(0).normal(size=(1, 128, 128, 3)).astype(np.float32),
        "input_image_meta": np.array([[128, 128]], np.float32),
        "input_anchors": tensorflow_nets.make_anchors()[None],
    }
    actual = runner.run(inputs)
    assert list(actual) == ["detection_boxes", "detection_scores", "detection_classes", "detection_masks"]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tensorflow_nets.make_mask_rcnn(), name="")
        expected = session.run(
            {name: f"{name}:0" for name in actual}, {f"{name}:0": values for name, values in inputs.items()}
        )
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-3)


def test_frozen_graph_inputs_and_outputs_options_select_subgraph(model_directory, tmp_path):
    options = {"inputs": ["Relu:0[-1, 32, 32, 16]"], "outputs": ["Relu_1"]}
    _, runner, _ = convert_and_load(model_directory / "mask_rcnn.pb", tmp_path, **options)
    actual = runner.run({"Relu": np.ones((2, 32, 32, 16), np.float32)})
    assert actual["Relu_1"].shape == (2, 16, 16, 16)


@pytest.mark.parametrize(("size", "fill_value"), [([5, 4], 0.0), ([1, 3], -2.0)])
def test_crop_and_resize_converts_without_loop_and_matches_tensorflow(tmp_path, size, fill_value):
    generator = np.random.default_rng(0)
    inputs = {
        "x": generator.normal(size=(2, 9, 12, 3)).astype(np.float32),
        "boxes": generator.uniform(-0.2, 1.2, (2, 20, 4)).astype(np.float32),  # some outside, some flipped
    }

    def crop_images(x, boxes):
        return tf.image.crop_and_resize(
            x, tf.reshape(boxes, [40, 4]), [0, 1] * 20, size, "bilinear", fill_value, "y"
        )

    with tf.Graph().as_default() as graph:
        placeholders = [tf.compat.v1.placeholder(tf.float32, inputs[name].shape, name) for name in inputs]
        tf.nn.relu(crop_images(*placeholders) + 9, "z")
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    _, runner, _ = convert_and_load(tmp_path / "g.pb", tmp_path)
    assert not {"Loop", "Resize"} & {node.op_type for node in load_model(tmp_path / "m.onnx").graph.node}
    np.testing.assert_allclose(runner.run(inputs)["z"], crop_images(**inputs) + 9, atol=1e-4)


def test_tensorflow_1_saved_model_converts_by_signature(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2])
        y = x @ tf.compat.v1.Variable([[1.0], [2.0]])
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "net"), {"operands": x}, {"total": y})
    _, runner, _ = convert_and_load(tmp_path / "net", tmp_path)
    assert runner.run({"operands": np.ones((1, 2), np.float32)}) == {"total": 3}
    with pytest.raises(ModelError, match="serving_default"):
        convert_and_load(tmp_path / "net", tmp_path, signature="other")


def test_saved_model_matches_tensorflow(model_directory, tmp_path):
    _, runner, _ = convert_and_load(model_directory / "digits", tmp_path)
    x = np.random.default_rng(0).random((3, 1, 8, 8), np.float32)
    loaded = tf.saved_model.load(model_directory / "digits")
    expected = loaded.signatures["serving_default"](image=x)
    for name, values in runner.run({"image": x}).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5)


@pytest.mark.parametrize(
    ("build_graph", "options", "message"),
    [
        (tf.nn.relu, {"outputs": ["Rellu"]}, "no 'Rellu'"),
        (tf.nn.relu, {"inputs": ["x[1,a]"]}, "expected NAME"),
        (lambda x: tf.compat.v1.placeholder(tf.float32, None, "open") + x, {}, "shape of input 'open'"),
        (lambda x: tf.math.digamma(x), {}, "Digamma"),
        (lambda x: x * tf.Variable(1.0), {}, "Freeze it"),
    ],
)
def test_unsupported_graph_error_names_the_cause(tmp_path, build_graph, options, message):
    with tf.Graph().as_default() as graph:
        build_graph(tf.compat.v1.placeholder(tf.float32, [1, 2], "x"))
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(ModelError, match=message):
        convert_and_load(tmp_path / "g.pb", tmp_path, **options)


def test_sweep_converts_each_model_once_and_continues_after_failure(model_directory, tmp_path, monkeypatch):
    # Two models by name, from a local Hugging Face cache.
    cache = tmp_path / "hub"
    for name in ("models--timm--tiny.tag", "models--tiny--encoder"):
        (cache / name / "refs").mkdir(parents=True)
        (cache / name / "refs/main").write_text(COMMIT)
    shutil.copytree(model_directory / "timm", cache / "models--timm--tiny.tag/snapshots" / COMMIT)
    (encoder := cache / "models--tiny--encoder/snapshots" / COMMIT).mkdir(parents=True)
    transformers.AutoTokenizer.from_pretrained(model_directory / "bert").save_pretrained(encoder)
    (encoder / "config.json").write_text(
        json.dumps({"architectures": ["BertModel"], "vocab_size": len(WORDS)})
    )
    normal = np.random.default_rng(0).normal
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["words"]),
        make_node("MatMul", ["words", "w"], ["y"]),
    ]
    weights = {"table": normal(size=(len(WORDS), 8)), "w": normal(size=(8, 8))}
    model = make_model(nodes, {"input_ids": (7, ["batch", 8])}, {"y": ["batch", 8, 8]}, weights)
    onnx.save(model, encoder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for name, value in (("HF_HUB_CACHE", str(cache)), ("HF_HUB_OFFLINE", "1")):
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)

    (tmp_path / "examples").symlink_to(model_directory)
    (tmp_path / "broken.prototxt").write_text("layer {")
    (tmp_path / "broken.caffemodel").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    image_data, text_data = "calib_data:examples/images", "calib_data:examples/texts.txt"
    models = [
        f"{{path:'timm:tiny.tag',{image_data},preprocess:{{std:0.3}}}}",
        f"{{path:examples/bert,{text_data}}}",
        f"{{path:'hf:tiny/encoder/model.onnx',{text_data}}}",
        f"{{path:broken.prototxt,{image_data},preprocess:caffe}}",
    ]
    override_lists = [
        [f"model={','.join(models)}"],
        ["model=caffe,frozen_graph", "model.calib_data=examples/images"],
    ]
    runs = {}
    for overrides in override_lists:
        with create_runner(tmp_path / "outputs", *overrides, *FAST_OVERRIDES) as sweep:
            runs |= run_to_completion(sweep)
    assert "ends in the middle of a block" in runs["broken minmax"].error
    trials = {name.split()[0]: run for name, run in runs.items() if run.precision == "int8" and not run.error}
    assert trials.keys() == {"tiny.tag", "bert", "encoder", "caffe", "frozen_graph"}, [
        run.error for run in runs.values()
    ]
    assert trials["encoder"].metrics["cosine"] > 99
    assert trials["tiny.tag"].params["model.path"] == f"timm:timm/tiny.tag@{COMMIT}"
    assert any("crop_fraction=0.8" in note for note in trials["tiny.tag"].notes)

    shutil.rmtree(cache)  # a nightly job that keeps only output_dir
    with create_runner(tmp_path / "outputs", *override_lists[0], *FAST_OVERRIDES, "calib.algo=mse") as sweep:
        conversions = [step for step in sweep.plan.shared_steps if step.kind == "convert"]
        assert [step.description for step in conversions if step.state == "pending"] == ["convert broken"]
        assert not any(run.error for run in sweep.plan.runs)
