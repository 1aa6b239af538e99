"""The observe step: activation histograms for all calibration sizes of one model and seed, in one pass."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from orchestrator.data.dataset import IndexedDataset
from orchestrator.errors import DataError
from orchestrator.graph.files import load_model
from orchestrator.quantization.histogram import save_histograms
from orchestrator.quantization.statistics import collect_statistics
from orchestrator.steps.context import StepContext
from orchestrator.steps.data import open_calibration_pool
from orchestrator.steps.entries import HISTOGRAMS_FILE, MODEL_FILE, StatisticsResult, load_signature
from orchestrator.steps.registry import compute_step_key
from orchestrator.steps.specs import StatisticsSpec


def run_statistics_step(context: StepContext, *specs: StatisticsSpec) -> None:
    """Store an entry for each of `specs`, which differ only in size.

    A size that exceeds the data is an error, raised after the other sizes are stored.
    """
    start_time = context.read_clock()
    signature = load_signature(context, specs[0].model.prepared)
    dataset, pool = open_calibration_pool(context, specs[0].samples, signature)
    feasible_specs = [
        spec for spec in specs if spec.samples.allow_fewer_samples or spec.samples.size <= len(pool)
    ]
    if feasible_specs:
        _store_statistics(context, feasible_specs, dataset, pool, start_time)
    if oversized := sorted(spec.samples.size for spec in specs if spec not in feasible_specs):
        holdout_count = len(dataset) - len(pool)
        raise DataError(
            f"calib.size={','.join(map(str, oversized))}, but {dataset.source} has only {len(pool)} samples"
            + (f" left after {holdout_count} are held out for evaluation." if holdout_count else ".")
        )


def _store_statistics(
    context: StepContext,
    specs: Sequence[StatisticsSpec],
    dataset: IndexedDataset,
    pool: list[int],
    start_time: float,
) -> None:
    specs, float_model = sorted(specs, key=lambda spec: spec.samples.size), specs[0].model
    sizes = [min(spec.samples.size, len(pool)) for spec in specs]
    model = load_model(context.get_entry(float_model.prepared).directory / MODEL_FILE)
    create_engine = None
    if float_model.backend_config is not None:
        create_engine = context.open_backend(
            float_model.backend_config, float_model.plugins
        ).create_float_runner
    snapshots = collect_statistics(
        model, dataset, pool, sizes, batch_size=specs[0].batch_size, create_engine=create_engine
    )
    latest = None

    def compute_entry(size: int, directory: Path) -> StatisticsResult:
        nonlocal latest
        while latest is None or latest.sample_count < size:  # another sweep may have stored the smaller sizes
            latest = next(snapshots)
        save_histograms(latest.histograms, directory / HISTOGRAMS_FILE)
        ids = [dataset.index.ids[sample_index] for sample_index in pool[:size]]
        return StatisticsResult(ids, latest.macs, context.read_clock() - start_time)

    for spec, size in zip(specs, sizes, strict=True):
        context.run_cached_stage(compute_step_key(spec), partial(compute_entry, size))
