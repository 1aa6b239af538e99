"""Every task and kind of data through the command line. One sweep runs them all, one per model."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from PIL import Image

from orchestrator.evaluation.metrics import find_agreement_metric
from tests.data.words import save_tokenizer
from tests.models import make_classifier, make_images, make_model

pytest.importorskip("pycocotools")
pytest.importorskip("tokenizers")
pytest.importorskip("jiwer")
pytest.importorskip("seqeval")

CELL_SIZE, GRID_SIZE = 8, 4
# Budgets that these few samples can confirm.
COMMON_ARGUMENTS = [
    "-cd",
    "conf",
    "backend=simulate",
    "repair=never",
    "gates.enabled=true",
    "max_drop=30",
    "min_agreement=70",
]
PLUGIN_SOURCE = """
import numpy as np
from helper import OFFSET

def read_samples(path, scale):
    for line in path.read_text().splitlines():
        yield {"x": np.full((3, 8, 8), scale * float(line)), "labels": 1}

def decode_boxes(outputs):
    boxes = outputs["output0"][0].T
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])
    return np.column_stack([corners, boxes[:, 4:].max(axis=1), boxes[:, 4:].argmax(axis=1)])

class LabelCounter:
    count = 0

    def update(self, outputs, reference, label):
        self.count += label == "1" and outputs["y"].shape == reference["y"].shape

    def compute(self):
        return self.count + OFFSET

class NegativeError:
    error = 0

    def update(self, outputs, reference, label):
        self.error = max(self.error, np.abs(outputs["y"][0] - label).max())

    def compute(self):
        return -self.error
"""


def make_detector():
    """YOLOv8's layout. Each cell of a grid is a box: of class 0 if it is red, and of class 1 if green."""
    centers = (np.indices((GRID_SIZE, GRID_SIZE))[::-1].reshape(2, -1) + 0.5) * CELL_SIZE
    weights = np.array([[1, 0, -1], [0, 1, -1]])[..., None, None] * np.full(
        (CELL_SIZE, CELL_SIZE), 12 / CELL_SIZE**2
    )
    return make_model(
        [
            make_node("Conv", ["x", "w", "b"], ["logits"], strides=[CELL_SIZE, CELL_SIZE]),
            make_node("Sigmoid", ["logits"], ["grid"]),
            make_node("Reshape", ["grid", "shape"], ["scores"]),
            make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
            make_node("Identity", ["im_info"], ["info"]),
        ],
        {"im_info": [1, 3], "x": [1, 3, 32, 32]},
        {"output0": [1, 6, GRID_SIZE**2], "info": [1, 3]},
        {
            "w": weights,
            "b": [-6.0, -6.0],
            "shape": [1, 2, -1],
            "boxes": np.vstack([centers, np.full_like(centers, CELL_SIZE)])[None],
        },
    )


def make_mask_rcnn():
    """torchvision's layout: takes one image, and returns a box, class, score and mask for each object."""
    cells = np.indices((GRID_SIZE, GRID_SIZE))[::-1].reshape(2, -1).T * CELL_SIZE
    model = make_detector()
    return make_model(
        [
            make_node("Unsqueeze", ["image", "first"], ["x"]),
            *model.graph.node[:2],
            make_node("Reshape", ["grid", "flat"], ["all"]),
            make_node("Greater", ["all", "half"], ["confident"]),
            *(
                make_node("Compress", [name, "confident"], [f"out{i}"], axis=0)
                for i, name in enumerate(["corners", "classes", "all", "planes"])
            ),
        ],
        {"image": [3, 32, 32]},
        {"out0": ["n", 4], "out1": (TensorProto.INT64, ["n"]), "out2": ["n"], "out3": ["n", 1, 300, 300]},
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer[:2]}
        | {
            "first": [0],
            "flat": [-1],
            "half": 0.5,
            "corners": np.tile(np.hstack([cells, cells + CELL_SIZE]), (2, 1)).astype(float),
            "classes": np.repeat([0, 1], GRID_SIZE**2),
            "planes": np.ones((2 * GRID_SIZE**2, 1, 300, 300)),
        },
    )


def make_segmenter():
    """Background, red and green."""
    weights = np.array([[0.0, 0, 0], [1, 0, -1], [0, 1, -1]])[..., None, None]
    return make_model(
        [make_node("Conv", ["x", "w", "b"], ["y"])],
        {"x": ["batch", 3, 32, 32]},
        {"y": ["batch", 3, 32, 32]},
        {"w": weights, "b": [0.5, 0, 0]},
    )


def make_text_classifier(length):
    """Class 1 if 'good' is more frequent than 'bad'."""
    table = np.random.default_rng(0).normal(0, 0.01, (8, 2))
    table[4:6] = [[0, 1], [1, 0]]
    tokens = (TensorProto.INT64, ["batch", length])
    return make_model(
        [
            make_node("Gather", ["table", "input_ids"], ["words"]),
            make_node("MatMul", ["words", "w"], ["hidden"]),
            make_node("ReduceMean", ["hidden"], ["logits"], axes=[1], keepdims=0),
        ],
        {"input_ids": tokens, "attention_mask": tokens},
        {"hidden": ["batch", length, 2], "logits": ["batch", 2]},
        {"table": table, "w": np.eye(2)},
    )


def make_tagger():
    """Tags 'good' and 'bad' as entities. The scores of [PAD] are so small that INT8 changes their class."""
    table = np.eye(3)[[0, 0, 0, 0, 1, 2, 0, 0]]
    table[1] = [0, 0, 1e-4]
    tokens = (TensorProto.INT64, ["batch", "tokens"])
    return make_model(
        [
            make_node("Gather", ["table", "input_ids"], ["words"]),
            make_node("MatMul", ["words", "w"], ["logits"]),
        ],
        {"input_ids": tokens, "attention_mask": tokens},
        {"logits": ["batch", "tokens", 3]},
        {"table": table, "w": np.eye(3)},
    )


def make_frame_classifier():
    return make_model(
        [make_node("MatMul", ["x", "w"], ["y"])],
        {"x": ["batch", 6, 3]},
        {"y": ["batch", 6, 3]},
        {"w": np.eye(3)},
    )


def make_upscaler():
    """Doubles an image's size, and brightens it by 0.01."""
    return make_model(
        [
            make_node("Conv", ["x", "w", "b"], ["bright"]),
            make_node("Resize", ["bright", "", "scales"], ["y"]),
        ],
        {"x": ["batch", 3, 32, 32]},
        {"y": ["batch", 3, 64, 64]},
        {"w": np.eye(3)[..., None, None], "b": [0.01] * 3, "scales": [1.0, 1, 2, 2]},
    )


def write_sequence_and_regression_data(directory):
    rows = [
        {
            "tokens": ["a"] * (i // 2) + [("bad", "good")[i % 2]],
            "ner_tags": ["O"] * (i // 2) + [("B-NEG", "B-POS")[i % 2]],
        }
        for i in range(10)
    ]
    (directory / "tagged.jsonl").write_text("\n".join(map(json.dumps, rows)))
    frames = np.eye(3)[[0, 1, 1, 0, 2, 0]] + np.random.default_rng(0).normal(0, 0.05, (16, 6, 3))
    np.savez(directory / "speech.npz", x=frames, labels=["ab"] * 15 + ["abab"])
    np.savez(directory / "frames.npz", x=frames, labels=frames + 0.25)
    (directory / "vocab.json").write_text(json.dumps({"A": 1, "<pad>": 0, "B": 2}))
    for name, size in (("small", (32, 16)), ("large", (64, 32))):
        (directory / name).mkdir()
        for i in range(8):
            Image.new("RGB", size, (25 * i, 99, 200)).save(directory / f"{name}/{i}.png")


def write_images(directory):
    """Write 2:1 images, which letterboxing offsets, each with one red or green square, and annotations."""
    for name in ("images", "labels", "shifted", "masks"):
        (directory / name).mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "g"}, {"id": 3, "name": "r"}]}
    for i, (label, row, column) in enumerate(np.ndindex(2, 2, 4)):
        mask = np.zeros((32, 64), np.uint8)
        mask[16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = label + 1
        Image.fromarray(np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])[mask]).save(
            directory / f"images/{i}.png"
        )
        mask[0] = 255
        Image.fromarray(mask).save(directory / f"masks/{i}.png")
        box = f"{(column + 0.5) / 4} {(row + 0.5) / 2} 0.25 0.5\n"
        (directory / f"labels/{i}.txt").write_text(f"{label} {box}")
        (directory / f"shifted/{i}.txt").write_text(f"{label + 2} {box}")
        coco["images"].append({"id": 50 - i, "file_name": f"{i}.png", "width": 64, "height": 32})
        coco["annotations"].append(
            {"image_id": 50 - i, "category_id": (3, 7)[label], "bbox": [16 * column, 16 * row, 16, 16]}
        )
    Image.new("RGB", (64, 32)).save(directory / "images/-.png")  # has no objects, and is read first
    Image.new("L", (64, 32)).save(directory / "masks/-.png")
    coco["images"].append({"id": 0, "file_name": "-.png", "width": 64, "height": 32})
    (directory / "coco.json").write_text(json.dumps(coco))


@pytest.fixture(scope="module")
def sweep(shared_cli):
    directory = shared_cli.directory
    write_images(directory)
    write_sequence_and_regression_data(directory)
    save_tokenizer(directory / "tokenizer.json")
    lines = [f"{'a ' * (i % 5)}{('bad', 'good')[i % 2]} film\t{i % 2}" for i in range(10)]
    (directory / "texts.tsv").write_text("\n".join(["sentence\tlabel", *lines]))
    (directory / "user_plugins.py").write_text(PLUGIN_SOURCE)
    (directory / "helper.py").write_text("OFFSET = 50")
    (directory / "numbers.dat").write_text("1\n2\n3\n-4")
    (directory / "batches").mkdir()
    for i in range(2):
        (directory / f"batches/batch{i}").write_bytes(
            np.int32([4, 3, 8, 8]).tobytes() + make_images(4, i).tobytes()
        )
    networks = {
        "detector": make_detector(),
        "segmenter": make_segmenter(),
        "rcnn": make_mask_rcnn(),
        "net": make_classifier(),
        "text": make_text_classifier("tokens"),
        "tagger": make_tagger(),
        "frames": make_frame_classifier(),
        "upscaler": make_upscaler(),
    }
    for name, model in networks.items():
        onnx.save(model, directory / f"{name}.onnx")

    def create_model_config(path, data, **settings):
        return {"path": f"{path}.onnx", "calib_data": data, "eval_data": data} | settings

    boxes = create_model_config("detector", "images", preprocess="yolo") | {
        "preprocess.inputs.im_info": "im_info"
    }
    yolo = boxes | {"detection": {"layout": "yolov8"}}
    text = create_model_config("text", "texts.tsv", text={"tokenizer": "tokenizer.json", "max_length": 8})
    models = {
        "yolo": yolo | {"annotations": "labels"},
        "coco": boxes
        | {
            "annotations": "coco.json",
            "detection.class_ids": "from_0",
            "decoder": {"_target_": "user_plugins.decode_boxes"},
        },
        "rcnn": create_model_config(
            "rcnn", "images", preprocess="yolo", annotations="labels", detection={"layout": "rcnn"}
        ),
        "unlabeled": yolo,
        "shifted": yolo | {"annotations": "shifted"},
        "masks": create_model_config(
            "segmenter", "images", preprocess="yolo", task="segmentation", annotations="masks"
        ),
        "ragged": text | {"text": {"tokenizer": "tokenizer.json", "pad": False}},
        "embedding": text | {"task": "embedding"},
        "tokens": create_model_config(
            "tagger",
            "tagged.jsonl",
            text=text["text"],
            task="token_classification",
            tags=["O", "B-POS", "B-NEG"],
        ),
        "ctc": create_model_config("frames", "speech.npz", task="ctc", classes="vocab.json"),
        "upscaler": create_model_config(
            "upscaler", "small", preprocess="yolo", task="regression", annotations="large"
        ),
        "arrays": create_model_config(
            "frames", "frames.npz", metric={"_target_": "user_plugins.NegativeError"}
        ),
        "batches": create_model_config("net", "batches"),
        "plugins": create_model_config(
            "net",
            "numbers.dat",
            reader={"_target_": "user_plugins.read_samples", "scale": 0.5},
            metric={"_target_": "user_plugins.LabelCounter"},
        ),
    }
    (directory / "conf/model").mkdir(parents=True)
    for name, settings in models.items():
        (directory / f"conf/model/{name}.yaml").write_text(json.dumps(settings))
    result = shared_cli.run_command("-m", "model=glob(*)", *COMMON_ARGUMENTS, expected_status=1)
    trials = {trial["params"]["model"]: trial for trial in result.trials}
    assert {
        name: trial["error"] for name, trial in trials.items() if trial["error"] and name != "shifted"
    } == {}
    return trials, result.output, result.sweep_directory


@pytest.mark.parametrize("name", ["yolo", "coco", "rcnn"])
def test_boxes_are_scored_in_original_image_coordinates(sweep, name):
    metrics = sweep[0][name]["metrics"]
    assert [metrics[key] for key in ("map", "map50", "map_float", "drop")] == [100, 100, 100, 0]
    assert sweep[0][name]["within_budget"]


def test_reference_subsamples_large_outputs(sweep, shared_cli):
    largest = max(file.stat().st_size for file in shared_cli.output_dir.glob("store/reference/*/*"))
    assert largest < 16 * 4 * 2**16 < 16 * 4 * 300 * 300


def test_detector_without_annotations_is_compared_with_float_boxes(sweep):
    metrics = sweep[0]["unlabeled"]["metrics"]
    assert metrics["box_agreement"] == 100
    assert not {"map", "drop"} & metrics.keys()


def test_mismatched_class_ids_are_reported_as_a_data_error(sweep):
    assert "Its boxes match but its classes do not" in sweep[0]["shifted"]["error"]


def test_masks_are_scored_without_letterbox_padding(sweep):
    metrics = sweep[0]["masks"]["metrics"]
    assert 97 < metrics["miou_float"] <= 100  # resizing rounds the corners
    assert metrics["miou"] > 97


def test_texts_of_different_lengths_are_classified(sweep):
    metrics = sweep[0]["ragged"]["metrics"]
    assert (metrics["top1"], metrics["eval_samples"]) == (100, 10)


def test_embeddings_are_scored_by_cosine_similarity(sweep):
    metrics = sweep[0]["embedding"]["metrics"]
    assert 99.9 < metrics["cosine_min"] <= metrics["cosine"] < metrics["cosine_float"] == 100
    assert metrics["drop"] == pytest.approx(100 - metrics["cosine"], abs=1e-9)


def test_word_tags_are_scored_as_entities_without_padding(sweep):
    metrics = sweep[0]["tokens"]["metrics"]
    assert [metrics[name] for name in ("entity_f1", "entity_agreement", "token_agreement")] == [100] * 3


def test_transcripts_are_scored_by_character_error_rate(sweep):
    metrics = sweep[0]["ctc"]["metrics"]
    assert metrics["cer"] == metrics["cer_float"] == pytest.approx(100 * 2 / 34)


def test_image_targets_are_scored_by_psnr_without_letterbox_padding(sweep):
    metrics = sweep[0]["upscaler"]["metrics"]
    assert metrics["psnr_float"] == pytest.approx(40, abs=0.01)
    assert metrics["drop"] == pytest.approx(40 - metrics["psnr"], abs=0.01)


def test_custom_metric_receives_array_labels(sweep):
    assert sweep[0]["arrays"]["metrics"]["custom_float"] == pytest.approx(-0.25)


def test_every_task_has_intervals_for_its_drop_and_its_label_free_measure(sweep):
    for metrics in (trial["metrics"] for trial in sweep[0].values() if not trial["error"]):
        for name in {"drop", find_agreement_metric(metrics)} & metrics.keys():
            assert metrics[f"{name}_low"] <= metrics[name] <= metrics[f"{name}_high"]
            assert metrics[f"{name}_low"] < metrics[f"{name}_high"]


def test_calibration_uses_every_sample_of_batch_files(sweep):
    assert sweep[0]["batches"]["params"]["calib.size"] == 8


def test_reports_show_primary_metric_of_each_task(sweep):
    _, output, directory = sweep
    for title in ("mAP", "mIoU", "cosine", "custom", "entity F1", "CER", "PSNR"):
        assert f" {title} " in output
        assert f"| {title} |" in (directory / "summary.md").read_text()
        assert f"{title}; float" in (directory / "report.html").read_text()


def test_trial_is_recomputed_and_gated_when_plugin_import_changes(sweep, shared_cli):
    assert sweep[0]["plugins"]["metrics"]["custom"] == 54
    (shared_cli.directory / "helper.py").write_text("OFFSET = 40.0")
    results = shared_cli.run_command("model=plugins", *COMMON_ARGUMENTS, expected_status=3).results
    changes = [(c["run"], c["metric"], c["before"], c["after"]) for c in results["changes"]]
    assert sorted(changes) == [("001", "custom", 54, 44), ("f01", "custom", 54, 44)]


def test_repaired_trial_is_within_budget_for_every_task(sweep, shared_cli):
    models = ["yolo", "coco", "rcnn", "unlabeled", "masks", "embedding", "arrays"]
    arguments = [*COMMON_ARGUMENTS, "repair=always", "output_dir=repaired"]
    shared_cli.run_command("-m", f"model={','.join(models)}", *arguments)
    trials = json.loads((shared_cli.directory / "repaired/latest/results.json").read_text())["trials"]
    repaired = {trial["params"]["model"]: trial["within_budget"] for trial in trials if trial["repaired"]}
    assert repaired == dict.fromkeys(models, True)
