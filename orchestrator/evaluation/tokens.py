"""Token classification: the F1 of whole entities as seqeval computes it, and the accuracy of tokens."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.errors import DataError, ModelError
from orchestrator.evaluation.classification import NO_CLASS, is_near_chance
from orchestrator.evaluation.evaluator import (
    DATA_ERROR_NOTE,
    EvaluationResult,
    Evaluator,
    GroundTruth,
    Prediction,
    find_output_name,
    summarize_agreement,
    summarize_drop,
)
from orchestrator.evaluation.intervals import compute_ratio_values
from orchestrator.tensors import Array, TensorDict, format_shape

_IOB_TAG_PATTERN = re.compile(r"O|[BIESLU](-.+)?")
_BILOU_PREFIXES = {"L": "E", "U": "S"}  # seqeval's default mode knows them by their IOBES names
_MIN_FLOAT_ENTITY_F1 = 5.0
_MIN_UNITS_FOR_CHECK = 8  # a correct model can miss all of fewer entities or tokens


def find_token_output(outputs: TensorDict) -> tuple[str, int | None]:
    """Return the name of the output with each token's scores or class, and the class count of scores."""
    name = find_output_name(
        outputs,
        "class scores of shape [batch, tokens, classes], or integer classes of shape [batch, tokens]",
        lambda output: output.ndim == (3 if output.dtype.kind == "f" else 2),
    )
    return name, outputs[name].shape[2] if outputs[name].ndim == 3 else None


class _MatchCounts:
    """For each sample, the matching and the total number of tokens, and of entities on both sides."""

    def __init__(self, tags: Sequence[str] | None) -> None:
        self._tags = tags
        self.tokens: list[tuple[int, int]] = []
        self.entities: list[tuple[int, int]] = []
        self.expected_entity_count = 0

    def add_sample(self, actual: Array, expected: Array) -> None:
        self.tokens.append((int((actual == expected).sum()), len(expected)))
        actual_entities, expected_entities = self._find_entities(actual), self._find_entities(expected)
        match_count = len(actual_entities & expected_entities)
        self.entities.append((2 * match_count, len(actual_entities) + len(expected_entities)))
        self.expected_entity_count += len(expected_entities)

    def _find_entities(self, classes: Array) -> set[tuple[str, int, int]]:
        if (tags := self._tags) is None:
            return set()
        from seqeval.metrics.sequence_labeling import get_entities

        return set(get_entities([tags[index] if 0 <= index < len(tags) else "O" for index in classes]))

    def compute_scores(self) -> dict[str, tuple[Array, int]]:
        """Return the per-sample values and the unit count for `token`, then for `entity` if there is any."""
        scores = {"token": (compute_ratio_values(*np.transpose(self.tokens)), sum(n for _, n in self.tokens))}
        if self.expected_entity_count:
            scores["entity"] = compute_ratio_values(*np.transpose(self.entities)), self.expected_entity_count
        return scores


class TokenClassificationEvaluator(Evaluator):
    """With IOB tags, entities decide: most tokens are outside any, so tagging none gives a high accuracy."""

    def __init__(self, example_outputs: TensorDict, tags: Sequence[str] | None) -> None:
        """`tags` are the names of the classes, in output order."""
        self._output_name, class_count = find_token_output(example_outputs)
        if tags and class_count not in (None, len(tags)):
            raise DataError(
                f"model.tags or model.classes names {len(tags)} tags, but '{self._output_name}' has "
                f"{class_count} classes."
            )
        self._class_count, self._has_tags = class_count or len(tags or ()), bool(tags)
        iob_tags = None
        if tags and all(map(_IOB_TAG_PATTERN.fullmatch, tags)):
            iob_tags = [_BILOU_PREFIXES.get(tag[0], tag[0]) + tag[1:] for tag in tags]
        self._reference_counts, self._label_counts, self._float_label_counts = (
            _MatchCounts(iob_tags) for _ in range(3)
        )

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        """Return the class of every position, including padding."""
        values = outputs[self._output_name][0]
        if values.ndim == 2:
            values = np.where(np.isnan(values).any(axis=1), NO_CLASS, values.argmax(axis=1))
        return [values.astype(np.int32)]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        (classes,), (float_classes,), labels = prediction, reference, ground_truth.label_array
        is_token = np.ones(len(classes), bool)
        if (token_mask := ground_truth.token_mask) is not None:
            if token_mask.size != len(classes):
                raise ModelError(
                    f"model.task=token_classification: expected '{self._output_name}' to have "
                    f"{token_mask.size} tokens on axis 1, as the input has, got {len(classes)}."
                )
            is_token = token_mask.ravel() != 0
        self._reference_counts.add_sample(classes[is_token], float_classes[is_token])
        if labels is None:
            return
        if labels.shape != classes.shape:
            raise DataError(
                f"{ground_truth.name} has labels of shape {format_shape(labels.shape)}, but the model "
                f"classifies {len(classes)} tokens. Give one label for each, and -100 where none applies."
            )
        is_scored = is_token & (labels >= 0)
        self._label_counts.add_sample(classes[is_scored], labels[is_scored])
        self._float_label_counts.add_sample(float_classes[is_scored], labels[is_scored])

    def compute_metrics(self) -> EvaluationResult:
        result = EvaluationResult({})
        # Entities come last, so that their losses replace those of the tokens.
        for unit, (agreements, unit_count) in self._reference_counts.compute_scores().items():
            result |= summarize_agreement(f"{unit}_agreement", 100 - agreements, len(agreements), unit_count)
            result.metrics["fidelity"] = result.metrics[f"{unit}_agreement"]
        if not self._label_counts.tokens:
            return result
        float_scores = self._float_label_counts.compute_scores()
        if not float_scores["token"][1]:
            raise DataError("every token's label is -100 or at padding. Set model.labels=false.")
        for unit, (scores, unit_count) in self._label_counts.compute_scores().items():
            name, float_values = "entity_f1" if unit == "entity" else "token_accuracy", float_scores[unit][0]
            result.metrics[name] = round(float(scores.mean()), 9)
            result.metrics[f"{name}_float"] = round(float(float_values.mean()), 9)
            result |= summarize_drop(float_values - scores, len(scores), unit_count)
        return result

    def list_notes(self) -> list[str]:
        note = "The tags have no names, so single tokens are scored. To score entities, set model.tags."
        return [] if self._has_tags else [note]

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        counts = self._label_counts
        if (
            counts.expected_entity_count >= _MIN_UNITS_FOR_CHECK
            and metrics["entity_f1"] < _MIN_FLOAT_ENTITY_F1
        ):
            problem = f"the float model's entity F1 is only {metrics['entity_f1']:.1f}"
        elif (
            self._class_count
            and sum(token_count for _, token_count in counts.tokens) >= _MIN_UNITS_FOR_CHECK
            and is_near_chance(metrics["token_accuracy"] / 100, self._class_count)
        ):
            problem = f"the float model is correct on only {metrics['token_accuracy']:.1f}% of the tokens"
        else:
            return
        raise DataError(
            f"{problem}. Check that the labels number the tags in the model's order, or give them by name. "
            f"{DATA_ERROR_NOTE}"
        )
