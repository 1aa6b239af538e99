"""CTC recognition of speech or text lines: greedy decoding, and the character error rate from jiwer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from orchestrator.data.labels import read_class_names
from orchestrator.data.tables import read_lines
from orchestrator.errors import ConfigError, DataError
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
from orchestrator.evaluation.padding import find_length, resample_mask
from orchestrator.limits import check_file_size
from orchestrator.tensors import Array, TensorDict, format_shape

_BLANK_TOKENS = ("<blank>", "<blk>", "[blank]", "<ctc_blank>", "<pad>", "[pad]")  # in order of precedence
_TOKEN_TEXTS = {"<s>": "", "</s>": "", "<space>": " ", "<unk>": "\ufffd", "[unk]": "\ufffd"}
_WORD_DELIMITER, _SENTENCEPIECE_SPACE = "|", "\u2581"
_PRIVATE_USE_START = 0xF0000  # without a vocabulary, each class is one character from here
_MAX_FLOAT_CER = 75.0
_MIN_CHARACTERS_FOR_CHECK = 32


def read_vocabulary(path: Path) -> list[str]:
    """Read model.classes as CTC tokens. In a text file, a line that holds one space is a token."""
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return read_class_names(path)
    lines = [line.text.rstrip("\r\n") for line in read_lines(check_file_size(path))]
    while lines and not lines[-1]:
        lines.pop()
    if all(line.split()[-1:] == [str(index)] for index, line in enumerate(lines)):  # Kaldi's "TOKEN INDEX"
        return [line.rpartition(" ")[0] or " " for line in lines]
    return lines


class CtcEvaluator(Evaluator):
    """Agreement is 100 minus the character error rate against the float model's transcripts."""

    def __init__(
        self, example_outputs: TensorDict, vocabulary: Sequence[str] | None, blank_index: int | None
    ) -> None:
        """`example_outputs`, the float model's for one sample, show the class axis and a missing blank."""
        self._output_name = find_output_name(
            example_outputs,
            "scores of shape [batch, frames, classes]",
            lambda output: output.ndim == 3 and output.dtype.kind == "f",
        )
        self._has_vocabulary, self._classes_first = bool(vocabulary), False
        scores = self._get_scores(example_outputs)
        if vocabulary:
            extra_counts = [size - len(vocabulary) for size in scores.shape]
            self._classes_first = extra_counts[0] in (0, 1, 2) and extra_counts[1] not in (0, 1, 2)
            scores = self._get_scores(example_outputs)
        class_frequencies = np.bincount(scores.argmax(axis=1), minlength=scores.shape[1])
        self._is_blank_inferred = blank_index is None
        self._blank_index, self._texts = _resolve_vocabulary(vocabulary, blank_index, class_frequencies)
        alphabet = "".join(self._texts)
        self._fold_case = str.upper if alphabet.isupper() else str.lower if alphabet.islower() else str
        self._reference_errors: list[tuple[int, int]] = []  # by sample: edits, expected length
        self._label_errors: dict[str, list[tuple[int, int]]] = {}  # the same, by metric name

    def predict(self, outputs: TensorDict, ground_truth: GroundTruth) -> list[Array]:
        """Return the classes of the best path over the unpadded frames, without repeats and blanks."""
        scores = self._get_scores(outputs)
        if (length := find_length(outputs)) is not None:
            scores = scores[:length]
        elif ground_truth.token_mask is not None:
            scores = scores[resample_mask(ground_truth.token_mask, len(scores))]
        path = np.where(np.isnan(scores).any(axis=1), self._blank_index, scores.argmax(axis=1))
        return [path[(np.diff(path, prepend=-1) != 0) & (path != self._blank_index)].astype(np.int32)]

    def update(self, prediction: Prediction, reference: Prediction, ground_truth: GroundTruth) -> None:
        text, float_text = self._decode_classes(prediction[0]), self._decode_classes(reference[0])
        self._reference_errors.append(_count_edits("cer", text, float_text))
        if (transcript := self._get_transcript(ground_truth)) is None:
            return
        for name in ("cer", "wer") if self._has_vocabulary else ("cer",):
            for suffix, actual in (("", text), ("_float", float_text)):
                self._label_errors.setdefault(name + suffix, []).append(
                    _count_edits(name, actual, transcript)
                )

    def compute_metrics(self) -> EvaluationResult:
        edit_counts, lengths = np.transpose(self._reference_errors)
        if not lengths.any() and not self._label_errors:
            raise DataError(
                "the float model's transcripts are all empty, so character_agreement is undefined. Check the "
                f"preprocessing and model.blank_index ({self._blank_index})."
            )
        disagreements = compute_ratio_values(edit_counts, lengths)
        result = summarize_agreement("character_agreement", disagreements, len(lengths), lengths.sum())
        result.metrics["fidelity"] = round(100 - float(disagreements.mean()), 9)
        if not self._label_errors:
            return result
        rates = {name: compute_ratio_values(*np.transpose(rows)) for name, rows in self._label_errors.items()}
        result.metrics.update({name: round(float(values.mean()), 9) for name, values in rates.items()})
        drops = rates["cer"] - rates["cer_float"]
        return result | summarize_drop(drops, len(drops), self._count_label_characters())

    def list_notes(self) -> list[str]:
        note = f"Class {self._blank_index} is interpreted as CTC's blank. model.blank_index selects another."
        return [note] if self._is_blank_inferred else []

    def check_float_metrics(self, metrics: Mapping[str, float]) -> None:
        if self._count_label_characters() >= _MIN_CHARACTERS_FOR_CHECK and metrics["cer"] > _MAX_FLOAT_CER:
            raise DataError(
                f"the float model's character error rate is {metrics['cer']:.1f}%. Check the preprocessing, "
                f"the order of model.classes, and model.blank_index ({self._blank_index}). {DATA_ERROR_NOTE}"
            )

    def _count_label_characters(self) -> int:
        return sum(length for _, length in self._label_errors.get("cer", ()))

    def _get_scores(self, outputs: TensorDict) -> Array:
        """Return one sample's scores with the shape [frames, classes]."""
        values = outputs[self._output_name]
        scores = values[0] if len(values) == 1 else values[:, 0]  # CRNN's output is time-major
        return np.asarray(scores.T if self._classes_first else scores)

    def _decode_classes(self, classes: Array) -> str:
        return " ".join("".join(self._texts[index] for index in classes).split())

    def _get_transcript(self, ground_truth: GroundTruth) -> str | None:
        """Return the sample's text, or its array of classes as text. Negative classes are padding."""
        if ground_truth.label is not None and self._has_vocabulary:
            return " ".join(self._fold_case(ground_truth.label).split())
        if (classes := ground_truth.label_array) is None:
            if ground_truth.label is None:
                return None
            raise DataError(
                "the labels are transcripts, so model.task=ctc needs the vocabulary. Set model.classes to a "
                "vocab.json or a file with one token a line, or set model.labels=false."
            )
        if classes.ndim > 1 or classes.dtype.kind not in "iu" or classes.max(initial=0) >= len(self._texts):
            raise DataError(
                f"the label of {ground_truth.name}: expected a transcript or a vector of classes below "
                f"{len(self._texts)}, got {classes.dtype} of shape {format_shape(classes.shape)}."
            )
        return self._decode_classes(classes[classes >= 0])


def _resolve_vocabulary(
    vocabulary: Sequence[str] | None, blank_index: int | None, class_frequencies: Array
) -> tuple[int, list[str]]:
    """Return the blank's index and each class's text. `class_frequencies` counts one sample's top classes."""
    class_count = len(class_frequencies)
    if blank_index is not None and not -class_count <= blank_index < class_count:
        raise ConfigError(f"model.blank_index={blank_index}, but the model has {class_count} classes.")
    tokens = list(vocabulary or map(chr, range(_PRIVATE_USE_START, _PRIVATE_USE_START + class_count)))
    if not 0 <= (missing_count := class_count - len(tokens)) <= 2:
        raise DataError(f"model.classes has {len(tokens)} tokens, but the model has {class_count} classes.")
    lowercase_tokens = [token.lower() for token in tokens]
    named_blanks = [lowercase_tokens.index(name) for name in _BLANK_TOKENS if name in lowercase_tokens]
    if blank_index is None:  # the blank is the most frequent class; a vocabulary omits it only at either end
        candidates = named_blanks[:1] or ([0, class_count - 1] if missing_count else range(class_count))
        blank_index = max(candidates, key=class_frequencies.__getitem__)
    blank_index %= class_count
    if named_blanks:
        tokens += [""] * missing_count  # transformers appends <s> and </s> to vocab.json
    elif missing_count:
        tokens += [" "] * (missing_count - 1)  # PaddleOCR appends a space to its dictionary
        tokens.insert(blank_index, "")
    texts = [_TOKEN_TEXTS.get(token.lower(), token).replace(_SENTENCEPIECE_SPACE, " ") for token in tokens]
    if named_blanks and not any(" " in text for text in texts):
        texts = [" " if text == _WORD_DELIMITER else text for text in texts]
    texts[blank_index] = ""
    return blank_index, texts


def _count_edits(metric: str, actual: str, expected: str) -> tuple[int, int]:
    """Return the edit distance and the length of `expected`: in words for "wer", in characters for "cer"."""
    import jiwer

    counts = (jiwer.process_words if metric == "wer" else jiwer.process_characters)(expected, actual)
    error_count = counts.substitutions + counts.deletions
    return error_count + counts.insertions, error_count + counts.hits
