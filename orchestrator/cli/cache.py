"""The `cache` commands: show, compare and convert calibration caches, and turn one into a Q/DQ model."""

import argparse
import math
from pathlib import Path

from orchestrator.errors import CacheError, OrchestratorError
from orchestrator.export.cache import check_output_path, convert_cache_file, save_model_atomically
from orchestrator.quantization.cache import (
    CalibrationCache,
    compute_fraction_within,
    compute_range_changes,
    read_cache,
)


def _describe_cache(path: Path, cache: CalibrationCache) -> str:
    version = f"TensorRT {cache.version}" if cache.version else "no TensorRT version"
    return f"{path}: {version}, {cache.calibrator} calibrator, {len(cache.scales)} tensors"


def _print_tensor_names(heading: str, names: list[str]) -> None:
    if names:
        print(f"\n{heading}:", *names, sep="\n  ")


def run_show_command(options: argparse.Namespace) -> int:
    cache = read_cache(options.cache)
    print(f"{_describe_cache(options.cache, cache)}\n\n{'range':>12} {'scale':>12}  tensor")
    for name, amax in cache.ranges.items():
        print(f"{amax:12.6g} {cache.scales[name]:12.6g}  {name}")
    unusable_names = [name for name, scale in cache.scales.items() if not 0 < scale < math.inf]
    _print_tensor_names("With no positive, finite scale", unusable_names)
    return 0


def run_compare_command(options: argparse.Namespace) -> int:
    cache_a, cache_b = read_cache(options.a), read_cache(options.b)
    ranges_a, ranges_b = cache_a.ranges, cache_b.ranges
    changes = compute_range_changes(ranges_a, ranges_b)
    if not changes:
        raise CacheError(
            f"{options.a} and {options.b} share no tensor, so they are for different models or exports: "
            f"one starts with '{next(iter(ranges_a))}', the other with '{next(iter(ranges_b))}'."
        )
    print(f"A  {_describe_cache(options.a, cache_a)}\nB  {_describe_cache(options.b, cache_b)}")
    print(
        f"{len(changes)} tensors in both: {compute_fraction_within(changes, 0.01):.1%} within 1%, "
        f"{compute_fraction_within(changes, 0.05):.1%} within 5%"
    )
    print(f"\n{'range in A':>12} {'range in B':>12} {'change':>10}  tensor")
    for name, change in changes.items():
        print(f"{ranges_a[name]:12.6g} {ranges_b[name]:12.6g} {change:+10.2%}  {name}")
    for label, ranges in (("A", ranges_a), ("B", ranges_b)):
        unmatched_names = [name for name in ranges if name not in changes]
        _print_tensor_names(f"Only in {label} ({len(unmatched_names)})", unmatched_names)
    return 0


def run_convert_command(options: argparse.Namespace) -> int:
    original, converted = convert_cache_file(
        options.cache, options.output, options.tensorrt, options.calibrator
    )
    print(f"Wrote {options.output}: {converted.header} instead of {original.header}, with the same scales.")
    return 0


def run_to_qdq_command(options: argparse.Namespace) -> int:
    from orchestrator.model_api import quantize_model  # lazy: the other cache commands do not need ONNX

    check_output_path(options.output, options.model, options.cache)
    cache = read_cache(options.cache)
    try:
        result = quantize_model(options.model, cache, keep_float=options.keep_float, fp16=options.fp16)
    except OrchestratorError as error:
        raise type(error)(str(error).replace("model.keep_float", "--keep-float")) from None
    save_model_atomically(result.qdq_model, options.output)
    print(f"Wrote {options.output}: INT8 with {'FP16' if options.fp16 else 'FP32'} around it.")
    for name in result.summary.keep_float:
        print(f"Not quantized: {name}")
    for name in result.summary.keep_fp32 if options.fp16 else []:
        print(f"In FP32, since FP16 would overflow: {name}")
    return 0
