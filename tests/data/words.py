"""A word-level tokenizer with a vocabulary of eight tokens."""

import json

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "good", "bad", "film", "a"]


def save_tokenizer(path):
    def make_piece(kind, piece_id, type_id=0):
        return {kind: {"id": piece_id, "type_id": type_id}}

    single = [
        make_piece("SpecialToken", "[CLS]"),
        make_piece("Sequence", "A"),
        make_piece("SpecialToken", "[SEP]"),
    ]
    vocabulary = {word: token_id for token_id, word in enumerate(WORDS)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, make_piece("Sequence", "B", 1), make_piece("SpecialToken", "[SEP]", 1)],
            "special_tokens": {
                token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]}
                for token in ("[CLS]", "[SEP]")
            },
        },
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(definition))
    return path
