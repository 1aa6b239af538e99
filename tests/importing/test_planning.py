"""Resolution of model names, commits and settings, which happens before any converter runs."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

from orchestrator.config.compose import compose_sweep
from orchestrator.config.groups import BUILT_IN_DIRECTORY
from orchestrator.config.model_source import ModelKind, ModelSource, parse_model_source
from orchestrator.config.serialization import format_command
from orchestrator.errors import ConfigError, ModelError
from orchestrator.importing import converters
from orchestrator.steps.registry import compute_step_key
from orchestrator.sweep.conversions import ConversionPlanner
from orchestrator.sweep.inputs import InputHasher
from orchestrator.sweep.resolution import choose_model_names
from tests.models import make_classifier

huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A fake hub, with every converter installed. It is unreachable while `commit` is None."""
    state = SimpleNamespace(commit="a" * 40, config={}, request_count=0)

    def get_metadata(_):
        state.request_count += 1
        if state.commit is None:
            raise ConnectionError("no route")
        return SimpleNamespace(commit_hash=state.commit)

    def download_file(*_, **__):
        if state.commit is None:
            raise FileNotFoundError("not in the cache")
        (tmp_path / "downloaded.json").write_text(json.dumps(state.config))
        return tmp_path / "downloaded.json"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", get_metadata)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(converters, "get_package_version", lambda _: "1")
    return state


def compose_trials(overrides):
    return compose_sweep(["model.calib_data=data", *shlex.split(overrides)]).trials


def plan_conversion(overrides):
    planner = ConversionPlanner(InputHasher(), Path("outputs"))
    config = planner.complete_config(compose_trials(overrides)[0])
    return config, planner.create_spec(config.model)


def plan_key(overrides):
    return compute_step_key(plan_conversion(overrides)[1])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("timm:resnet18.a1_in1k", ModelSource("timm", "resnet18.a1_in1k")),
        ("transformers:a/b-1.5@refs/pr/3", ModelSource("transformers", "a/b-1.5", "", "refs/pr/3")),
        ("hf:a/b/onnx/m.onnx@v1", ModelSource("hf", "a/b", "onnx/m.onnx", "v1")),
        ("hf://a/b/m.onnx", ModelSource("hf", "a/b", "m.onnx")),
    ],
)
def test_hub_name_parses_to_model_source(path, expected):
    assert parse_model_source(compose_trials(f"model.path={path}")[0].model.path) == expected


def test_onnx_model_with_pb_suffix_needs_no_conversion():
    Path("net.pb").write_bytes(make_classifier().SerializeToString())
    assert plan_conversion("model.path=net.pb")[1] is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.path=hf:a/b", "expected hf:OWNER/NAME/FILE.onnx"),
        ("model.path=hf:a/b/../c.onnx", "expected hf:OWNER"),
        ("model.path=transformers:./mine", "needs no transformers:"),
        ("model=timm:resnet18", "write model.path=timm:resnet18"),
        ("model.path=a.onnx model.convert.weights=a.caffemodel", "is for a Caffe"),
        ("model.path=a.caffemodel", "write model.path=DEPLOY.prototxt"),
    ],
)
def test_invalid_model_path_error_names_the_fix(overrides, message):
    Path("a.caffemodel").touch()
    with pytest.raises((ConfigError, ModelError), match=message):
        plan_conversion(overrides)


def test_missing_extra_is_reported_before_hub_request(hub, monkeypatch):
    monkeypatch.setattr(converters, "get_package_version", {"torch": "1"}.get)
    with pytest.raises(ModelError, match='Install the "timm" extra, or: pip install timm'):
        plan_conversion("model.path=timm:a.b")
    assert not hub.request_count


def test_hub_text_model_requires_tokenizers_package(hub, monkeypatch):
    hub.config = {"vocab_size": 9}
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ConfigError, match="pip install tokenizers"):
        plan_conversion("model.path=hf:a/b/c.onnx")


def test_conversion_key_depends_on_commit_size_and_converter_version(hub, monkeypatch):
    config, spec = plan_conversion("model.path=timm:a.b")
    first_key = compute_step_key(spec)
    assert config.model.path == f"timm:timm/a.b@{hub.commit}"
    assert plan_key("model.path=timm:a.b calib.algo=mse preprocess.mean=0.5") == first_key
    assert plan_key("model.path=timm:a.b preprocess.size=64") != first_key
    hub.commit = "b" * 40
    assert (second_key := plan_key("model.path=timm:a.b")) != first_key
    monkeypatch.setattr(converters, "get_package_version", lambda _: "2")
    assert plan_key("model.path=timm:a.b") != second_key


def test_conversion_key_depends_on_content_of_both_caffe_files():
    keys = []
    for text, weights in (("a", "a"), ("b", "a"), ("b", "b"), ("a", "a")):
        Path("net.prototxt").write_text(text)
        Path("net.caffemodel").write_text(weights)
        keys.append(plan_key("model.path=net.prototxt"))
    assert (len(set(keys)), keys[0]) == (3, keys[3])


def test_unreachable_hub_falls_back_to_last_commit_and_task(hub):
    hub.config = {"architectures": ["BertModel"], "vocab_size": 9}
    online = plan_conversion("model.path=transformers:a/b")
    hub.commit = None
    assert plan_conversion("model.path=transformers:a/b") == online
    assert plan_conversion(f"model.path={online[0].model.path}") == online
    with pytest.raises(ModelError, match=r"gave no config.json of a/c: no route"):
        plan_conversion("model.path=transformers:a/c")


def test_hub_is_queried_once_for_all_trials(hub):
    planner = ConversionPlanner(InputHasher(), Path("outputs"))
    for config in compose_trials("model.path=timm:a.b calib.seed=range(5)"):
        planner.complete_config(planner.complete_config(config))  # as for a repaired trial
    assert hub.request_count == 1


def test_task_is_inferred_from_hub_config_unless_set(hub):
    Path("labels").mkdir()
    coco = {"1": "person", "90": "toothbrush"}
    hub.config = {"architectures": ["DetrForObjectDetection"], "model_type": "detr", "id2label": coco}
    detection = plan_conversion("model.path=transformers:a/b model.annotations=labels")[0].model.detection
    assert (detection.layout, detection.class_ids) == ("detr", "coco91")
    assert (
        plan_conversion("model.path=transformers:a/b model.annotations=a.json")[0].model.detection.class_ids
        is None
    )
    assert not plan_conversion("model.path=transformers:a/b model.task=outputs")[0].model.is_detector
    hub.config = {"architectures": ["SegformerForSemanticSegmentation"]}
    assert plan_conversion("model.path=transformers:a/b")[0].model.task == "segmentation"
    hub.config = {"architectures": ["BertForMaskedLM"], "vocab_size": 9}
    model = plan_conversion("model.path=hf:a/b/c.onnx")[0].model
    assert (model.task, model.text.tokenizer) == ("embedding", None)
    hub.config = {"architectures": ["GPT2LMHeadModel"]}
    with pytest.raises(ModelError, match="GPT2LMHeadModel cannot be exported"):
        plan_conversion("model.path=transformers:a/b")


@pytest.mark.parametrize("path", ["transformers:a/b", "hf:a/b/c.onnx"])
def test_token_classifier_gets_task_and_tags_from_hub_config_unless_set(hub, path):
    id2label = {"2": "I-PER", "0": "O", "1": "B-PER"}
    hub.config = {"architectures": ["BertForTokenClassification"], "vocab_size": 9, "id2label": id2label}
    config = plan_conversion(f"model.path={path} backend=simulate model.name=ner")[0]
    assert (config.model.task, config.model.tags) == ("token_classification", ["O", "B-PER", "I-PER"])
    assert compose_sweep(shlex.split(format_command(config))[3:]).trials[0].model.tags == config.model.tags
    assert plan_conversion(f"model.path={path} model.tags=[a,b,c]")[0].model.tags == ["a", "b", "c"]
    assert not plan_conversion(f"model.path={path} model.task=outputs")[0].model.tags


def test_timm_model_without_head_gets_embedding_task(hub):
    hub.config = {"num_classes": 1000}
    assert plan_conversion("model.path=timm:a.b")[0].model.task == "auto"
    hub.config = {"num_classes": 0, "pretrained_cfg": {}}
    Path("local").mkdir()
    Path("local/config.json").write_text(json.dumps(hub.config))
    for path in ("timm:a.b", "local"):
        assert plan_conversion(f"model.path={path}")[0].model.task == "embedding"
    assert plan_conversion("model.path=timm:a.b model.task=outputs")[0].model.task == "outputs"


def test_hub_config_accepts_numeric_labels(hub):
    hub.config = {"architectures": ["BertModel"], "id2label": {"0": 0}}
    assert plan_conversion("model.path=transformers:a/b")[0].model.task == "embedding"


@pytest.mark.parametrize(
    ("overrides", "inherited_count"),
    [("", 9), ("preprocess.resize=stretch", 8), ("preprocess=unit", 0), ("model.preprocess=unit", 0)],
)
def test_model_preprocessing_is_inherited_except_for_overrides_and_presets(overrides, inherited_count):
    (config,) = compose_trials(f"model.path=timm:a.b backend=simulate {overrides}")
    config = replace(config, model=replace(config.model, name=choose_model_names([config.model])[0]))
    assert len(set(config.model.inherited_preprocess_fields) - {"layout"}) == inherited_count
    assert compose_sweep(shlex.split(format_command(config))[3:]).trials == [config]


def test_default_model_names_derive_from_hub_names():
    paths = "timm:a.b,timm:a.c,hf:x/y/onnx/model.onnx,transformers:p/q@1,transformers:p/q@2"
    names = choose_model_names([config.model for config in compose_trials(f"model.path={paths}")])
    assert names == ["a.b", "a.c", "y", "1/p/q", "2/p/q"]


def test_built_in_model_configs_compose_and_cover_every_kind():
    Path("examples/digits").mkdir(parents=True)
    Path("examples/digits/saved_model.pb").touch()
    Path("examples/mask_rcnn.pb").write_bytes(b"\n")
    names = [file.stem for file in (BUILT_IN_DIRECTORY / "model").glob("*.yaml") if file.stem != "custom"]
    kinds = {
        parse_model_source(config.model.path).kind for config in compose_trials(f"model={','.join(names)}")
    }
    assert kinds == set(get_args(ModelKind))


def test_converter_registry_covers_every_kind_except_onnx():
    assert converters.CONVERTERS.keys() == set(get_args(ModelKind)) - {"onnx"}
