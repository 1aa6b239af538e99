"""Synthetic sweep results, with the files that a real sweep would write."""

import itertools
import json

import numpy as np

from orchestrator.config.schema import GatesConfig
from orchestrator.evaluation.intervals import compute_paired_interval
from orchestrator.results.schema import FORMAT_VERSION, Run, SweepResults, TrackingInfo
from orchestrator.results.selection import compute_exit_status, finalize_results, recommend_runs


def make_trial(
    run_id="001", top1=80.0, latency_ms=1.0, *, model="net", algo="minmax", params=(), metrics=(), **fields
):
    """The float model's top-1 is 80. `top1=None` means no labels, and `latency_ms=None` no latency."""
    all_metrics = {"agreement": 98.0, "sqnr_db": 30.0, "eval_samples": 1000, "engine_size_mb": 11.8}
    if top1 is not None:
        drop = 80 - top1
        all_metrics |= {"top1": top1, "top1_float": 80.0, "drop": drop}
        all_metrics |= {"drop_low": drop - 0.4, "drop_high": drop + 0.4}
    if latency_ms is not None:
        all_metrics |= {
            "latency_p50_ms": latency_ms,
            "latency_p90_ms": latency_ms,
            "latency_drift_percent": 0.0,
        }
        all_metrics |= {"speedup": 2 / latency_ms, "layers": 3, "layers_int8": 2, "layers_opaque": 0}
    all_metrics |= dict(metrics)
    default_params = {
        "model": model,
        "backend": "tensorrt",
        "batch_size": 1,
        "max_drop": 1.0,
        "min_agreement": 95.0,
    }
    if algo is not None:
        default_params |= {"calib.algo": algo, "calib.size": 128, "calib.seed": 0}
    default_fields = {
        "name": f"{model} {algo} {run_id}",
        "status": "ok",
        "within_budget": all_metrics["agreement"] >= 95 if top1 is None else top1 >= 79,
        "identity": f"{model} {run_id}",
        "device": "GPU A",
        "baseline": "f01",
        "command": "python -m orchestrator model.path=net.onnx",
    }
    return Run(run_id, params=default_params | dict(params), metrics=all_metrics, **default_fields | fields)


def compute_classifier_metrics(sample_count, lost_count, gained_count=None):
    """Return what a classifier stores. With `gained_count=None` it has no labels."""
    flip_count = lost_count + (gained_count or 0)
    metrics = {"agreement": 100 - 100 * flip_count / sample_count, "eval_samples": sample_count}
    if gained_count is not None:
        indices = np.arange(sample_count)
        is_correct, is_float_correct = indices >= lost_count, (indices < lost_count) | (indices >= flip_count)
        low, high = compute_paired_interval(is_float_correct, is_correct)
        metrics |= {
            "top1": 100 * is_correct.mean().item(),
            "top1_float": 100 * is_float_correct.mean().item(),
        }
        metrics |= {
            "drop": 100 * (lost_count - gained_count) / sample_count,
            "drop_low": low,
            "drop_high": high,
        }
    return metrics


def make_counted_trial(run_id, sample_count, lost_count, gained_count=None, **fields):
    """Return a trial that loses `lost_count` samples and gains `gained_count`, with no verdict yet."""
    metrics = compute_classifier_metrics(sample_count, lost_count, gained_count) | fields.pop("metrics", {})
    return make_trial(run_id, None, metrics=metrics, within_budget=None, **fields)


def make_baseline(run_id="f01", top1=80.0, latency_ms=2.0, *, model="net", **fields):
    default_fields = {"name": f"{model} fp16", "precision": "fp16", "baseline": None}
    return make_trial(run_id, top1, latency_ms, model=model, algo=None, **default_fields | fields)


def make_failed_trial(run_id="001", error="the worker died of SIGSEGV", **fields):
    run = make_trial(
        run_id, status="failed", error=error, failed_stage="build", within_budget=False, **fields
    )
    run.metrics = {}
    return run


def make_results(*runs, sweep_id="night-1"):
    tracking = TrackingInfo("http://127.0.0.1:1", "int8")
    results = SweepResults(
        FORMAT_VERSION, sweep_id, "python -m orchestrator", "2025-01-01T02:00:00+00:00", tracking
    )
    for run in runs:
        results.add_run(run)
    return results


def make_tensor_entry(name, clipped_percent=0.0, **fields):
    """Return an entry of tensors.json."""
    return {
        "name": name,
        "quantized": True,
        "clipped_percent": clipped_percent,
        "sqnr_db": 35.0,
        "range": 8 / (1 + clipped_percent),
        "amax": 8.0,
        "sketch": [int(1e6 * 0.8**index) for index in range(64)],
    } | fields


def attach_artifact(directory, run, artifact_name, filename, content):
    """Write `content`, as JSON unless it is a string, under the sweep `directory`. Returns its path."""
    run.artifacts[artifact_name] = f"trials/{run.id}/{filename}"
    path = directory / run.artifacts[artifact_name]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_run_files(results, directory):
    """Write each run's files to the sweep `directory`. Predictions that a run already has are kept."""
    results.directory = directory
    directory.mkdir(parents=True, exist_ok=True)
    for run in results.runs:
        attach_artifact(
            directory, run, "config", "config.yaml", "batch_size: 1\nmlflow: {tracking_uri: null}\n"
        )
        if run.status == "ok":
            attach_artifact(directory, run, "engine", "model.engine", f"the engine of {run.id}")
        if run.status == "ok" and "predictions" not in run.artifacts:
            is_correct = np.arange(1000) < 10 * (run.accuracy or 0)
            np.savez(attach_artifact(directory, run, "predictions", "predictions.npz", ""), hits=is_correct)


def conclude_sweep(results, directory, *, gated=False, previous_directory=None):
    """Like `finalize_sweep`, but the product computes the verdicts, findings and changes.

    With `gated`, `directory` must be OUTPUT_DIR/sweeps/ID.
    """
    write_run_files(results, directory)
    results.gated = gated
    finalize_results(results, GatesConfig(), previous_directory)
    results.save()
    return results


def finalize_sweep(results, directory):
    """Write each run's files to `directory`, set the recommendations and exit status, and save."""
    write_run_files(results, directory)
    results.recommendations = recommend_runs(results)
    results.status, results.exit_status = "finished", compute_exit_status(results)
    results.save()
    return results


def make_large_results(directory):
    """200 trials of five models: accurate, broken by entropy2, repaired, unlabeled, and without latency."""
    rng, runs, ids = np.random.default_rng(0), [], (f"{number:03}" for number in itertools.count(1))
    clipped_percents = {"minmax": 0.0, "entropy2": 0.9, "percentile": 0.01, "mse": 0.05}
    tensor_names = [f"/layer{i}/layer{i}.0/{'downsample/' * (i == 4)}act/Relu_output_0" for i in range(6)]
    models = ["resnet18", "resnet50", "mobilenet", "detector", "deit"]
    for model, batch_size in itertools.product(models, [1, 32]):
        has_latency, has_labels = model != "deit", model != "detector"
        params = {"batch_size": batch_size, "backend": "tensorrt" if has_latency else "simulate"}
        fields = {"model": model, "params": params, "metrics": {"agreement": 99.9}}
        top1, latency_ms = 80.0 if has_labels else None, 2.0 if has_latency else None
        runs.append(baseline := make_baseline(f"f{len(runs)}", top1, latency_ms, **fields))
        for algo, size in itertools.product(clipped_percents, [32, 64, 128, 256, 512]):
            name = f"{model} {algo} batch_size={batch_size} size={size}"
            fields = {"model": model, "algo": algo, "params": params | {"calib.size": size}, "name": name}
            if (model, algo, size) == ("resnet18", "mse", 512):
                runs.append(make_failed_trial(next(ids), **fields))
                log = "building\nFatal Python error: Segmentation fault"
                attach_artifact(directory, runs[-1], "log", "log.txt", log)
                continue
            drop = rng.gamma(2, 2 / size**0.5) + {"mobilenet": 30}.get(model, 0)
            drop += 70 * ((model, algo) == ("resnet50", "entropy2") and size > 128)
            top1 = round(80 - drop, 1) if has_labels else None
            latency_ms = rng.normal(1.3, 0.04) if has_latency else None
            metrics = {"agreement": 99 - 3 * min(drop, 30), "sqnr_db": 30 - drop / 3}
            runs.append(
                make_trial(next(ids), top1, latency_ms, metrics=metrics, baseline=baseline.id, **fields)
            )
            entries = [
                make_tensor_entry(name, clipped_percents[algo] * index)
                for index, name in enumerate(tensor_names)
            ]
            attach_artifact(directory, runs[-1], "tensors", "tensors.json", entries)
        if model == "mobilenet":
            fields |= {
                "algo": "repaired",
                "name": f"{model} repaired batch_size={batch_size}",
                "repaired": True,
            }
            fields |= {"baseline": baseline.id, "notes": ["Equalized 9 layers."]}
            runs.append(make_trial(next(ids), 79.4, 1.6 + batch_size / 40, **fields))
            layer = {"name": "/conv_dw/Conv", "operator": "Conv", "sqnr_db": 2.0}
            layer |= {"noise_percent": 91, "multiply_adds_percent": 1}
            attach_artifact(directory, runs[-1], "ranking", "ranking.json", [layer])
    return make_results(*runs)
