"""Specs of every kind and the store entries that they read, in the serialized form of store format 1.

All file digests are constants, so the resulting keys do not depend on library versions.
"""

import dataclasses
import json

import msgspec
import numpy as np
import onnx

from orchestrator.data.records import write_records
from tests.models import make_classifier, make_images

SAMPLE_COUNT = 12
SAMPLE_IDS = [f"sample-{index}" for index in range(SAMPLE_COUNT)]
SIGNATURE = {
    "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 3, 8, 8]}],
    "outputs": [{"name": "y", "dtype": "float32", "shape": ["batch", 4]}],
    "fixed_batch": None,
}
RANGES = {"x": 2.5, "r1": 0.125}
# kind -> (stored value, file names)
ENTRIES = {
    "convert": ({"preprocess": None, "notes": []}, ["model.onnx"]),
    "prepare": ({"signature": SIGNATURE, "notes": []}, ["model.onnx"]),
    "index": ({"ids": SAMPLE_IDS, "labels": None, "images": None, "arrays": []}, []),
    "decode": (None, ["samples.bin"]),
    "load": ({"ids": SAMPLE_IDS, "labels": None, "preprocess": None, "notes": []}, ["samples.bin"]),
    "reference": ({"task": {"class_output": 0, "labels": None}, "notes": []}, []),
    "observe": ({"ids": SAMPLE_IDS, "multiply_adds": {}, "seconds": 1.0}, ["histograms.msgpack"]),
    "repair": (
        {"ranges": RANGES, "keep_float": ["conv1"], "changes": []},
        ["model.onnx", "histograms.msgpack", "ranking.json"],
    ),
    "quantize": (
        {"ranges": RANGES, "keep_float": ["head"], "keep_fp32": ["add"], "notes": ["a note"]},
        ["calibration.cache", "qdq.onnx", "tensors.json"],
    ),
    "rank": (None, ["ranking.json"]),
    "build": ({"name": "model.engine"}, ["model.engine", "calibration.cache"]),
    "evaluate": ({}, ["predictions.npz"]),
    "time": ({"metrics": {}, "notes": []}, ["layers.json"]),
}


def write_fixtures(directory):
    """Write `directory`/KIND for each of ENTRIES, a data file and a cache. Return the last two by digest."""
    for kind, (value, file_names) in ENTRIES.items():
        (directory / kind).mkdir()
        for name in file_names:
            path = directory / kind / name
            if name == "model.onnx":
                onnx.save(make_classifier(), path)
            elif name == "samples.bin":
                write_records(path, ([image[None]] for image in make_images(SAMPLE_COUNT)))
            else:
                path.write_bytes(b"\x80")  # an empty MessagePack map
        files = {name: {"size": 1, "modified": 0, "digest": f"{kind}/{name}"} for name in file_names}
        (directory / kind / "entry.json").write_text(
            json.dumps({"value": value, "seconds": 1.0, "files": files})
        )
    np.save(directory / "arrays.npy", make_images(SAMPLE_COUNT))
    return {"arrays": directory / "arrays.npy", "cache": directory / "quantize/calibration.cache"}


def add_specs(add_spec):
    """Call `add_spec(name, kind, spec)` for each case, in dependency order. It must return the spec's key."""

    def to_content(digest):
        return {"digest": digest}

    def to_plugin(setting):
        config = {"_target_": "package.function", "scale": 0.5, "path": "table.csv"}
        return {
            "setting": setting,
            "config": config,
            "code": [to_content("code")],
            "files": [to_content("table")],
        }

    no_files = {"file": None, "weights": None}
    timm = {"kind": "timm", "repository": "timm/resnet18", "revision": "0" * 40}
    converted = add_spec(
        "convert timm",
        "convert",
        {"origin": timm, **no_files, "options": {}, "size": [224, 224], "packages": {"timm": "1.0.20"}},
    )
    caffe = {"kind": "caffe"}
    caffe_files = {"file": to_content("prototxt"), "weights": to_content("caffemodel")}
    add_spec(
        "convert caffe",
        "convert",
        {"origin": caffe, **caffe_files, "options": {"outputs": ["prob"]}, "size": None, "packages": {}},
    )
    libraries = "onnx 1.19.0 onnxruntime 1.23.0"
    prepared = add_spec("prepare onnx", "prepare", {"file": to_content("model"), "libraries": libraries})
    add_spec("prepare converted", "prepare", {"file": None, "libraries": libraries, "converted": converted})
    index = add_spec("index arrays", "index", {"source": to_content("arrays")})
    add_spec("index text", "index", {"source": to_content("texts"), "text_columns": ["sentence"]})
    add_spec("index reader", "index", {"source": to_content("numbers"), "reader": to_plugin("model.reader")})

    arrays = {
        "setting": "model.calib_data",
        "source": to_content("arrays"),
        "index": index,
        "preprocess": None,
        "holdout": None,
        "libraries": "pillow 12.0.0",
    }
    images = arrays | {
        "setting": "model.eval_data",
        "preprocess": {
            "size": [32, 64],
            "resize": "letterbox",
            "mean": [0.5, 0.4, 0.3],
            "inputs": {"k": 1.0},
        },
        "constants": {"prior": to_content("prior")},
        "holdout": 0.25,
        "converted": converted,
        "inherited": ["mean", "std"],
    }
    text = arrays | {
        "text": {"max_length": 128, "columns": ["sentence"]},
        "tokenizer": to_content("tokenizer"),
    }
    add_spec("inspect", "inspect", {"prepared": prepared, "data": arrays})
    loaded = add_spec("load arrays", "load", {"prepared": prepared, "data": arrays, "size": 8})
    add_spec("load images", "load", {"prepared": prepared, "data": images, "size": None})
    add_spec("load text", "load", {"prepared": prepared, "data": text, "size": None})

    simulate = {"backend": "simulate", "runtime": "onnxruntime 1.23.0"}
    onnxruntime = simulate | {"backend": "onnxruntime", "onnxruntime": {"threads": 2}, "weight_levels": 63}
    tensorrt = {"backend": "tensorrt", "runtime": "tensorrt 8.5.3.1 on NVIDIA H200 9.0"}
    implicit = tensorrt | {"tensorrt": {"mode": "implicit", "workspace_mb": 512, "dla_core": 0}}
    float_model = {"prepared": prepared, "tensorrt": None, "plugins": []}
    plugin_model = {"prepared": prepared, "tensorrt": tensorrt, "plugins": [to_content("library")]}
    detection = {
        "task": "detection",
        "outputs": ["y"],
        "use_labels": True,
        "annotations": to_content("coco"),
        "detection": {"layout": "yolov8", "class_ids": [1, 3]},
        "ignore_index": 255,
        "decoder": to_plugin("model.decoder"),
        "metric": to_plugin("model.metric"),
        "libraries": "pycocotools 2.0.10",
    }
    task = {"samples": loaded, "task": "auto", "outputs": [], "use_labels": True, "classes": None}
    reference = add_spec("reference classification", "reference", {"model": float_model, **task})
    add_spec(
        "reference detection",
        "reference",
        {"model": plugin_model, **task, "classes": to_content("classes"), "judging": detection},
    )

    samples = {"data": arrays, "seed": 1, "size": 512, "or_fewer": True}
    statistics = add_spec(
        "observe", "observe", {"model": float_model, "samples": samples, "batch_size": None}
    )
    add_spec("observe plugin", "observe", {"model": plugin_model, "samples": samples, "batch_size": 4})
    repair_spec = {"prepared": prepared, "samples": samples, "reference": reference, "keep_float": ["head"]}
    repair_spec |= {"max_drop": 1.0, "min_agreement": 95.0}
    repair = add_spec("repair", "repair", repair_spec)
    add_spec("repair detection", "repair", repair_spec | {"judging": detection})

    def to_engine(target, **overrides):
        timing = {"seconds": 0.5, "cuda_graph": True, "hardware": "a device", "occasion": "sweep-1"}
        engine = {"prepared": prepared, "target": target, "plugins": [], "batch_size": 4, "shapes": {}}
        return engine | {"samples": loaded, "reference": reference, "timing": timing} | overrides

    shapes = {"x": {"min": [1, 3, 8, 8], "max": [8, 3, 8, 8], "opt": [4, 3, 8, 8]}}
    engines = {
        "simulate": to_engine(simulate),
        "onnxruntime": to_engine(onnxruntime),
        "tensorrt": to_engine(tensorrt),
        "tensorrt implicit": to_engine(implicit, shapes=shapes),
        "tensorrt detection": to_engine(tensorrt, plugins=[to_content("library")], judging=detection),
        "tensorrt without data": to_engine(tensorrt, samples=None, reference=None),
    }
    calib = {"algo": "entropy2", "cache_version": "8.5.3"}
    trial = {"statistics": statistics, "calib": calib, "cache": None, "samples": samples}
    trial |= {"keep_float": ["head"], "repair": None, "rank_layers": False}
    for name, engine in engines.items():
        add_spec(
            f"baseline {name}", "baseline", {"bench": engine, "statistics": statistics, "converted": True}
        )
        add_spec(f"trial {name}", "trial", trial | {"bench": engine})
    for name, overrides in {
        "ranked": {"rank_layers": True},
        "repaired": {"repair": repair},
        "from cache": {"cache": to_content("cache"), "statistics": None, "samples": None},
        "native": {"calib": calib | {"native": True}, "bench": engines["tensorrt implicit"]},
    }.items():
        add_spec(f"trial {name}", "trial", trial | {"bench": engines["tensorrt"]} | overrides)


def fill_defaults(value):
    """msgspec.convert leaves a dataclass's defaults on its class, where the encoder does not find them."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, msgspec.Struct):
        names = value.__struct_fields__
    else:
        return value
    return type(value)(**{name: fill_defaults(getattr(value, name)) for name in names})


def has_traceable_stages(name):
    """Return whether the case runs stages, and needs no input but those of write_fixtures."""
    return name == "load arrays" or name.startswith(("baseline", "trial"))
