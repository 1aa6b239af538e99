"""What trials show together: the spread over seeds, which algorithms differ, and a sufficient size."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from itertools import combinations
from statistics import fmean, stdev

import numpy as np

from orchestrator.evaluation.intervals import (
    CONFIDENCE,
    DISAGREEMENTS_KEY,
    DROPS_KEY,
    compare_predictions,
    compute_mean_interval,
    get_losses,
)
from orchestrator.evaluation.metrics import find_agreement_metric, get_metric_unit
from orchestrator.results.findings import (
    AlgorithmComparison,
    ComparisonGroup,
    Findings,
    SeedSummary,
    SufficientSize,
)
from orchestrator.results.losses import Loss, compute_z_score, list_losses
from orchestrator.results.schema import Run, SweepResults
from orchestrator.tensors import TensorDict

_ALGORITHM_PARAMS = ("calib.algo", "calib.percentile", "calib.native", "calib.cache")
_MAX_PAIRWISE_ALGORITHMS = 8  # above this, each is compared only with the best, to keep the cost linear
_MAX_CONCLUSIONS_PER_TOPIC = 6

PredictionLoader = Callable[[Run], TensorDict]


def analyze_sweep(results: SweepResults) -> list[Findings]:
    """Return the findings of each comparison group that varies the seed, the algorithm or the size."""
    all_findings = []
    for group, runs in results.group_runs().items():
        trials = [
            run for run in runs if run.role == "trial" and not run.repaired and run.accuracy is not None
        ]
        for comparable_trials in _group_by(trials, _get_metric_name):
            findings = _analyze_trials(group, comparable_trials, create_prediction_loader(results))
            all_findings += [findings] if findings.conclusions else []
    return all_findings


def create_prediction_loader(results: SweepResults) -> PredictionLoader:
    """Return a function that reads, once, the arrays of a run's predictions.npz that hold its losses."""

    @cache
    def load_arrays(artifact: str) -> TensorDict:
        with np.load(results.directory / artifact) as arrays:
            return {key: arrays[key] for key in ("hits", DROPS_KEY, DISAGREEMENTS_KEY) if key in arrays}

    return lambda run: load_arrays(run.artifacts["predictions"])


def _analyze_trials(
    group: ComparisonGroup, trials: list[Run], load_predictions: PredictionLoader
) -> Findings:
    findings = Findings(*group, _get_metric_name(trials[0]))
    findings.seeds = [
        _summarize_seeds(runs)
        for runs in _group_variants(trials, "calib.seed")
        if _varies(runs, "calib.seed")
    ]
    findings.sizes = [
        _find_sufficient_size(runs)
        for runs in _group_variants(trials, "calib.size", "calib.seed")
        if _varies(runs, "calib.size")
    ]
    algorithm_conclusions = []
    for runs in _group_variants(trials, *_ALGORITHM_PARAMS, "calib.size", "calib.seed"):
        if comparisons := _compare_algorithms(runs, load_predictions):
            findings.algorithms += comparisons
            algorithm_conclusions += _describe_comparisons(comparisons)
    for conclusions in (
        [_describe_seeds(summary, findings.metric) for summary in findings.seeds],
        algorithm_conclusions,
        [_describe_size(size) for size in findings.sizes],
    ):
        findings.conclusions += conclusions[:_MAX_CONCLUSIONS_PER_TOPIC]
        if (omitted_count := len(conclusions) - _MAX_CONCLUSIONS_PER_TOPIC) > 0:
            findings.conclusions[-1] += f" results.json has {omitted_count} more like this."
    return findings


def _summarize_seeds(runs: list[Run]) -> SeedSummary:
    values = [run.metrics[_get_metric_name(run)] for run in runs]
    name = _format_name(runs[0], "seed")
    return SeedSummary(name, [run.id for run in runs], fmean(values), stdev(values), min(values), max(values))


def _find_sufficient_size(runs: list[Run]) -> SufficientSize:
    """A size is enough if a trial of it is within budget, and so is the mean over its seeds."""
    runs_by_size = {
        group[0].params["calib.size"]: group
        for group in _group_by(runs, lambda run: run.params["calib.size"])
    }
    sufficient_sizes = [
        size
        for size, group in runs_by_size.items()
        if any(run.within_budget for run in group)
        and round(fmean(_get_loss(run).value for run in group), 9) <= _get_loss(group[0]).budget
    ]
    name = _format_name(runs[0], "size", "seed")
    return SufficientSize(name, min(sufficient_sizes, default=None), sorted(runs_by_size))


def _compare_algorithms(runs: list[Run], load_predictions: PredictionLoader) -> list[AlgorithmComparison]:
    """Compare the algorithms of `runs`, which differ in nothing else but size and seed."""
    algorithms = _group_variants(runs, "calib.size", "calib.seed")
    if len(algorithms) < 2 or not get_losses(load_predictions(runs[0])).size:
        return []
    algorithms.sort(key=lambda group: fmean(get_losses(load_predictions(run)).mean() for run in group))
    pair_count = math.comb(len(algorithms), 2)  # also if only the best is compared, since the data chose it
    pairs: Iterable[tuple[list[Run], list[Run]]] = combinations(algorithms, 2)
    if len(algorithms) > _MAX_PAIRWISE_ALGORITHMS:
        pairs = ((algorithms[0], other) for other in algorithms[1:])
    comparisons = (_compare_pair(first, second, pair_count, load_predictions) for first, second in pairs)
    return [comparison for comparison in comparisons if comparison]


def _compare_pair(
    first_runs: list[Run], second_runs: list[Run], pair_count: int, load_predictions: PredictionLoader
) -> AlgorithmComparison | None:
    """Compare two algorithms sample by sample, averaged over the sizes and seeds that both have."""
    first, second = (
        {(run.params.get("calib.size"), run.params.get("calib.seed")): load_predictions(run) for run in runs}
        for runs in (first_runs, second_runs)
    )
    if not (cells := [cell for cell in first if cell in second]):
        return None
    differences = np.array([get_losses(second[cell]) - get_losses(first[cell]) for cell in cells])
    difference, confidence = float(differences.mean()), 1 - (1 - CONFIDENCE) / pair_count
    unit = _get_loss_unit(first_runs[0], load_predictions(first_runs[0]))
    if len(cells) == 1:
        interval = compare_predictions(second[cells[0]], first[cells[0]], confidence)
        assert interval is not None
        low, high = interval
    else:
        outcome_count = (first[cells[0]]["hits"].size or None) if unit == "points" else None
        low, _ = compute_mean_interval(differences.mean(axis=0), outcome_count, confidence)
        # A seed shifts all samples together, so the variance over samples does not include its effect.
        seeds = np.array([seed for _, seed in cells])
        seed_means = [differences[seeds == seed].mean() for seed in set(seeds.tolist())]
        seed_error = np.std(seed_means, ddof=1) / math.sqrt(len(seed_means)) if len(seed_means) > 1 else 0
        margin = math.hypot(difference - low, compute_z_score(pair_count) * seed_error)
        low, high = difference - margin, difference + margin
    names = [_format_name(runs[0], "size", "seed") for runs in (first_runs, second_runs)]
    if difference < 0:
        names, difference, low, high = names[::-1], -difference, -high, -low
    return AlgorithmComparison(names[0], names[1], difference, low, high, low > 0, unit)


def _describe_seeds(summary: SeedSummary, metric: str) -> str:
    return (
        f"{summary.name}, over {len(summary.runs)} seeds: mean {metric} {summary.mean:.2f}, "
        f"standard deviation {summary.std:.2f}, range {summary.min:.2f} to {summary.max:.2f}."
    )


def _describe_comparisons(comparisons: list[AlgorithmComparison]) -> list[str]:
    conclusions = [
        f"{pair.better} is better than {pair.worse}, by {pair.difference:.2f} {pair.unit} "
        f"(95% interval {pair.low:.2f} to {pair.high:.2f})."
        for pair in comparisons
        if pair.differs
    ]
    if tied_pairs := [pair for pair in comparisons if not pair.differs]:
        subject = "the other pairs of algorithms" if conclusions else "the algorithms"
        if len(tied_pairs) == 1:
            subject = f"{tied_pairs[0].better} and {tied_pairs[0].worse}"
        max_difference = max(pair.high for pair in tied_pairs)
        conclusions.append(
            f"These samples cannot distinguish {subject}: "
            f"they differ by at most {max_difference:.2f} {tied_pairs[0].unit}."
        )
    return conclusions


def _describe_size(size: SufficientSize) -> str:
    sizes = ", ".join(map(str, size.sizes))
    if size.size is None:
        return f"{size.name}: no calib.size of {sizes} is shown to be enough."
    return f"{size.name}: calib.size={size.size} is the smallest of {sizes} that is enough."


def _get_loss(run: Run) -> Loss:
    return list_losses(run)[0]


def _get_metric_name(run: Run) -> str:
    return "drop" if "drop" in run.metrics else find_agreement_metric(run.metrics) or "agreement"


def _get_loss_unit(run: Run, predictions: TensorDict) -> str:
    """Outputs that are compared by value store negative SQNRs, whose mean is not the run's loss."""
    is_budget_loss = math.isclose(get_losses(predictions).mean(), _get_loss(run).value, abs_tol=0.1)
    return get_metric_unit(run.accuracy_metric) if is_budget_loss or "drop" in run.metrics else "dB"


def _format_name(run: Run, *omitted_labels: str) -> str:
    """Return `run.name` without the model, the comparison group and the settings `omitted_labels`."""
    prefixes = tuple(f"{label}=" for label in ("batch_size", "backend", *omitted_labels))
    return " ".join(
        word for word in run.name.removeprefix(run.model).split() if not word.startswith(prefixes)
    )


def _varies(runs: list[Run], key: str) -> bool:
    return len({run.params.get(key) for run in runs}) > 1


def _group_variants(runs: list[Run], *varied_keys: str) -> list[list[Run]]:
    return _group_by(runs, lambda run: run.get_variant_key(*varied_keys))


def _group_by(runs: list[Run], get_key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return list(groups.values())
