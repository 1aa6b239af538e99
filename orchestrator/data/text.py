"""Tokenizing texts into a model's inputs."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.schema import TokenizerConfig
from orchestrator.errors import DataError
from orchestrator.limits import check_file_size
from orchestrator.tensors import Array, TensorDict, TensorSpec

DEFAULT_MAX_LENGTH = 128

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")  # older BERT checkpoints have only vocab.txt
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_PADDING_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")
# For each attribute of tokenizers.Encoding, the substrings that identify its model input. The first wins.
_INPUT_KEYWORDS = {
    "attention_mask": ("mask",),
    "type_ids": ("type", "segment"),
    "ids": ("ids", "token", "input"),
}


def resolve_tokenizer_file(name: str) -> Path:
    """Return the tokenizer file for `name`: an absolute path, or a Hugging Face repository."""
    if (path := Path(name)).is_absolute():
        candidates = [path / file_name for file_name in _TOKENIZER_FILES] if path.is_dir() else [path]
        return next(filter(Path.exists, candidates), candidates[0])
    from huggingface_hub import hf_hub_download

    causes = []
    for file_name in _TOKENIZER_FILES:
        try:
            return Path(hf_hub_download(name, file_name))
        except Exception as error:  # huggingface_hub's errors have no common base class
            causes.append(str(error).strip().partition("\n")[0])
    raise DataError(
        f"model.text.tokenizer: {name} is not a file, and Hugging Face gave no tokenizer.json: {causes[0]}"
    )


class TextEncoder:
    """Tokenizes, truncates and pads to the model's static sequence length, or else to `config.max_length`."""

    def __init__(self, tokenizer_file: Path, config: TokenizerConfig, input_specs: list[TensorSpec]) -> None:
        from tokenizers import Tokenizer

        self._encoding_attributes = {spec.name: _find_encoding_attribute(spec) for spec in input_specs}
        static_length = next((spec.shape[1] for spec in input_specs if isinstance(spec.shape[1], int)), None)
        if static_length and config.max_length and config.max_length > static_length:
            raise DataError(
                f"model.text.max_length={config.max_length}, but the model takes {static_length} tokens."
            )
        max_length = config.max_length or static_length or DEFAULT_MAX_LENGTH
        self._padded_length = static_length or (max_length if config.pad else 0)
        # Truncation is set in the JSON, which unlike the Python API is the same in tokenizers 0.x and 1.x.
        truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
        try:
            text = check_file_size(tokenizer_file).read_text(encoding="utf-8-sig")
            if tokenizer_file.suffix.lower() == ".txt":
                text = _create_bert_tokenizer(text).to_str()
            definition = dict(json.loads(text))
            tokenizer: Any = Tokenizer.from_str(
                json.dumps(definition | {"truncation": truncation, "padding": None})
            )
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # tokenizers raises the base class
            raise DataError(
                f"model.text.tokenizer: {tokenizer_file} is not a tokenizer.json or a vocab.txt: {error}"
            ) from None
        padding = definition.get("padding") or {}
        pad_ids = (padding.get("pad_id"), *map(self._tokenizer.token_to_id, _PADDING_TOKENS), 0)
        self._pad_id = next(pad_id for pad_id in pad_ids if pad_id is not None)
        self._is_left_padded = padding.get("direction") == "Left"

    def __call__(self, texts: list[str]) -> TensorDict:
        """Return the model's inputs for one text or one text pair, as a batch of one."""
        encoding = self._tokenizer.encode_batch([texts[0] if len(texts) == 1 else (texts[0], texts[1])])[0]
        return {
            name: self._pad(getattr(encoding, attribute), self._pad_id if attribute == "ids" else 0)[None]
            for name, attribute in self._encoding_attributes.items()
        }

    def find_word_starts(self, words: list[str]) -> Array:
        """Return for each token of the padded text `" ".join(words)` the word that it starts, or -1."""
        # tokenizers 1.x has no offsets, so a word starts where the encoding of the words before it ends.
        token_ids = list(self._tokenizer.encode_batch([" ".join(words)])[0].ids)
        special_count = len(self._tokenizer.encode_batch([""])[0].ids)
        prefixes = [" ".join(words[:count]) for count in range(min(len(words), 2 * len(token_ids)) + 1)]
        encodings = self._tokenizer.encode_batch(prefixes, add_special_tokens=False)
        content_ids = list(encodings[-1].ids)[: len(token_ids) - special_count]
        offsets = (i for i in range(special_count + 1) if token_ids[i : i + len(content_ids)] == content_ids)
        offset, word_indices = next(offsets, 0), [-1] * len(token_ids)
        for word_index, (start, end) in enumerate(pairwise(len(encoding.ids) for encoding in encodings)):
            if start < min(end, len(content_ids)):
                word_indices[offset + start] = word_index
        return self._pad(word_indices, -1)

    def _pad(self, values: Any, pad_value: int) -> Array:
        padding_count = max(0, self._padded_length - len(values))
        pad_width = (padding_count, 0) if self._is_left_padded else (0, padding_count)
        return np.pad(np.array(values, np.int64), pad_width, constant_values=pad_value)


def _create_bert_tokenizer(vocabulary_text: str) -> Any:
    """Create BERT's WordPiece tokenizer from a vocab.txt. It lowercases unless a token has a capital."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    lines = vocabulary_text.removesuffix("\n").split("\n")
    vocabulary = {token.rstrip(" "): token_id for token_id, token in enumerate(lines)}
    if missing := [token for token in ("[CLS]", "[SEP]", "[UNK]") if token not in vocabulary]:
        raise ValueError(f"it has no line {missing[0]}, as BERT's has")
    is_cased = any(token.isascii() and token.isalpha() and not token.islower() for token in vocabulary)
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=100))
    tokenizer.add_special_tokens([token for token in _BERT_SPECIAL_TOKENS if token in vocabulary])
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=not is_cased)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    cls_id, sep_id = vocabulary["[CLS]"], vocabulary["[SEP]"]
    if hasattr(processors, "BertProcessing"):  # removed in tokenizers 1.0
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", sep_id), ("[CLS]", cls_id))
    else:
        single: list[dict[str, Any]] = [{"ids": [cls_id]}, {"seq": "A"}, {"ids": [sep_id]}]
        pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [sep_id], "type_id": 1}]
        tokenizer.post_processor = processors.TemplateProcessing(single, pair)
    return tokenizer


def _find_encoding_attribute(spec: TensorSpec) -> str:
    name = spec.name.lower()
    if len(spec.shape) == 2 and "position" not in name:
        for attribute, keywords in _INPUT_KEYWORDS.items():
            if any(keyword in name for keyword in keywords):
                return attribute
    raise DataError(
        "a tokenizer gives input_ids, attention_mask and token_type_ids, but the model takes "
        f"'{spec.name}'. Save its inputs as arrays, or use model.reader."
    )
