"""Simulates how often an engine with a known true loss is called `within`, at the default budgets.

`python -m tests.results.simulation` prints the tables in docs/results.md.
"""

from functools import cache

import numpy as np

from orchestrator.config.schema import DetectionConfig
from orchestrator.evaluation.ctc import CtcEvaluator
from orchestrator.evaluation.custom import JACKKNIFE_GROUP_COUNT, CustomMetricEvaluator
from orchestrator.evaluation.detection import DetectionEvaluator
from orchestrator.evaluation.embedding import EmbeddingEvaluator
from orchestrator.evaluation.evaluator import GroundTruth, run_evaluation
from orchestrator.evaluation.segmentation import SegmentationEvaluator
from orchestrator.evaluation.tokens import TokenClassificationEvaluator
from orchestrator.results.budget import assess_runs
from orchestrator.results.schema import Run
from tests.results.factories import compute_classifier_metrics

MAX_DROP, MIN_AGREEMENT = 1.0, 95.0
SAMPLE_COUNTS = (8, 32, 128, 768)
# The percentage of samples that an engine gains by chance, and loses by chance. None: there are no labels,
# so every flip is a loss.
FLIP_PERCENTS = {"labels, 1.5% in total": 0.75, "labels, 1.5% each way": 1.5, "no labels": None}
# The metrics of the other tasks. Each sample has UNIT_COUNT boxes, pixels, tokens or characters.
TASK_METRICS = (
    *("map", "miou", "token_accuracy", "cer", "cosine", "custom"),
    *("box_agreement", "mask_agreement", "token_agreement", "character_agreement"),
)
UNIT_COUNT = 10

_compute_metrics = cache(compute_classifier_metrics)


def simulate_within_percent(
    budget_multiple, sample_count, flip_percent, *, trial_count=1, varied_key="calib.seed", sweep_count=1000
):
    """Return the percentage of sweeps in which a trial is `within`.

    The trials differ in `varied_key`, and each has a true loss of `budget_multiple` budgets. Their errors are
    independent, which gives selection the most freedom.
    """
    has_labels = flip_percent is not None
    gain_rate = (flip_percent or 0) / 100
    loss_rate = gain_rate + budget_multiple * (MAX_DROP if has_labels else 100 - MIN_AGREEMENT) / 100
    probabilities = [loss_rate, gain_rate, 1 - loss_rate - gain_rate]
    counts = np.random.default_rng(0).multinomial(sample_count, probabilities, (sweep_count, trial_count))
    params = {"max_drop": MAX_DROP, "min_agreement": MIN_AGREEMENT}
    trials = [Run(str(index), "", "ok", params | {varied_key: index}) for index in range(trial_count)]
    within_count = 0
    for sweep_counts in counts.tolist():
        for trial, (lost_count, gained_count, _) in zip(trials, sweep_counts, strict=True):
            trial.metrics = _compute_metrics(sample_count, lost_count, gained_count if has_labels else None)
        within_count += any(assessment.status == "within" for assessment in assess_runs(trials).values())
    return 100 * within_count / sweep_count


class _AccuracyMetric:
    correct_count = total_count = 0

    def update(self, outputs, reference, label):
        self.correct_count += np.count_nonzero(outputs["y"] == reference["y"])
        self.total_count += UNIT_COUNT

    def compute(self):
        return 100 * self.correct_count / self.total_count


def _create_task_case(metric, sample_count, wrong_unit_count):
    """Return an evaluator, a correct prediction, one with `wrong_unit_count` errors, and the ground truth."""
    indices = np.arange(UNIT_COUNT)
    is_correct, classes = indices >= wrong_unit_count, 1 + indices % 2
    wrong_classes = np.where(is_correct, classes, 0)
    match metric:
        case "map" | "box_agreement":
            boxes = np.array([[index, 0, index + 0.5, 1, 0.9, 0] for index in indices])
            ground_truth = GroundTruth(annotation=boxes * [1, 1, 1, 1, 0, 0])
            return (
                DetectionEvaluator(DetectionConfig(), np.asarray),
                [boxes],
                [boxes[is_correct]],
                ground_truth,
            )
        case "miou" | "mask_agreement":
            evaluator = SegmentationEvaluator({"y": classes[None, None]}, 255, channels_last=False)
            return evaluator, [classes] * 2, [wrong_classes] * 2, GroundTruth(annotation=classes)
        case "token_accuracy" | "token_agreement":
            evaluator = TokenClassificationEvaluator({"y": classes[None]}, None)
            return evaluator, [classes], [wrong_classes], GroundTruth(label_array=classes)
        case "cer" | "character_agreement":
            evaluator = CtcEvaluator({"y": np.eye(3)[None, classes]}, None, 0)
            return evaluator, [classes], [classes[is_correct]], GroundTruth(label_array=classes)
        case "cosine":
            cosine = is_correct.mean()
            vectors = np.array([[1, 0], [cosine, np.sqrt(1 - cosine**2)]])
            return EmbeddingEvaluator({"y": vectors}), vectors[:1], vectors[1:], GroundTruth()
    float_values = [100] * (1 + min(sample_count, JACKKNIFE_GROUP_COUNT))
    evaluator = CustomMetricEvaluator(_AccuracyMetric, ["y"], float_values)
    return evaluator, [classes], [wrong_classes], GroundTruth()


def assess_task_trial(metric, sample_count, wrong_sample_count=0, wrong_unit_count=UNIT_COUNT):
    """Return the verdict on a trial with `wrong_unit_count` errors in `wrong_sample_count` random samples."""
    evaluator, correct, wrong, ground_truth = _create_task_case(metric, sample_count, wrong_unit_count)
    if metric.endswith("agreement"):
        ground_truth = GroundTruth()
    is_wrong = np.random.default_rng(wrong_sample_count).permutation(sample_count) < wrong_sample_count
    pairs = [(wrong if flag else correct, correct) for flag in is_wrong]
    metrics = run_evaluation(evaluator, pairs, lambda _: ground_truth).metrics | {
        "eval_samples": sample_count
    }
    params = {"max_drop": MAX_DROP, "min_agreement": MIN_AGREEMENT}
    return assess_runs([Run("001", "", "ok", params, metrics=metrics)])["001"]


def simulate_task_within_percent(metric, budget_multiple, sample_count, wrong_unit_count, sweep_count=1000):
    """Return the percentage of trials that are `within`, if samples have 0 or `wrong_unit_count` errors."""
    budget = 100 - MIN_AGREEMENT if metric.endswith("agreement") else MAX_DROP
    wrong_rate = budget_multiple * budget / 100 * UNIT_COUNT / wrong_unit_count
    wrong_counts = np.random.default_rng(0).binomial(sample_count, wrong_rate, sweep_count)
    within_count = 0
    for wrong_count, frequency in zip(*np.unique(wrong_counts, return_counts=True), strict=True):
        assessment = assess_task_trial(metric, sample_count, wrong_count, wrong_unit_count)
        within_count += frequency * (assessment.status == "within")
    return 100 * within_count / sweep_count


def print_task_table(sweep_count=10_000):
    columns = [(3, (8, 32, 128), 10), (3, (8, 32, 128), 5), (0.25, (300,), 1)]
    for metric in TASK_METRICS:
        cells = [
            " / ".join(
                f"{simulate_task_within_percent(metric, multiple, count, unit_count, sweep_count):.1f}"
                for count in sample_counts
            )
            for multiple, sample_counts, unit_count in columns
        ]
        print(f"| `{metric}` | {' | '.join(cells)} |", flush=True)


def print_table(sweep_count=10_000):
    selections = {
        "one trial": (1, "calib.seed"),
        "12 seeds": (12, "calib.seed"),
        "12 algorithms": (12, "calib.algo"),
    }
    rows = [(3, selection) for selection in selections] + [(0.25, "one trial"), (0.25, "12 seeds")]
    for budget_multiple, selection in rows:
        trial_count, varied_key = selections[selection]
        options = {"trial_count": trial_count, "varied_key": varied_key, "sweep_count": sweep_count}
        cells = [
            " / ".join(
                f"{simulate_within_percent(budget_multiple, count, flip_percent, **options):.1f}"
                for count in SAMPLE_COUNTS
            )
            for flip_percent in FLIP_PERCENTS.values()
        ]
        print(f"| {budget_multiple} x, {selection} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print_table()
    print_task_table()
