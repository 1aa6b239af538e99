"""Export the models of docs/repair.md from Hugging Face. Requires torch, timm and transformers.

python benchmarks/repair/export.py DIRECTORY --sst2 SST2_DIRECTORY [MODEL ...]
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "mobilenetv3_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "deit_tiny": "timm/deit_tiny_patch16_224.fb_in1k",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "regnety_002": "timm/regnety_002.pycls_in1k",
    "convnext_atto": "timm/convnext_atto.d2_in1k",
}
SEQUENCE_LENGTH = 64


class LogitsWrapper(torch.nn.Module):
    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.classifier(input_ids=input_ids, attention_mask=attention_mask).logits


def export_module(module: torch.nn.Module, example_inputs: dict[str, torch.Tensor], path: Path) -> None:
    torch.onnx.export(
        module.eval(),
        tuple(example_inputs.values()),
        path,
        input_names=list(example_inputs),
        output_names=["logits"],
        dynamic_axes={name: {0: "batch"} for name in [*example_inputs, "logits"]},
        opset_version=17,
        dynamo=False,
    )


def export_text_model(repository: str, sst2_directory: Path, path: Path) -> None:
    """Export `repository` to `path`, and write the tokenized calib.npz and dev.npz beside it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    for split in ("calib", "dev"):
        with (sst2_directory / f"{split}.tsv").open(newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        sentences = [row["sentence"] for row in rows]
        tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=SEQUENCE_LENGTH)
        inputs = {key: np.array(tokens[key], np.int64) for key in ("input_ids", "attention_mask")}
        np.savez(path.parent / f"{split}.npz", labels=[int(row["label"]) for row in rows], **inputs)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        repository, attn_implementation="eager"
    )
    export_module(
        LogitsWrapper(model), {key: torch.from_numpy(values[:2]) for key, values in inputs.items()}, path
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--sst2", type=Path, required=True, help="a directory with calib.tsv and dev.tsv")
    arguments = parser.parse_intermixed_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        repository, path = MODELS[name], arguments.directory / f"{name}.onnx"
        if repository.startswith("timm/"):
            model = timm.create_model(f"hf-hub:{repository}", pretrained=True)
            export_module(model, {"input": torch.zeros(2, 3, 224, 224)}, path)
        else:
            export_text_model(repository, arguments.sst2, path)


if __name__ == "__main__":
    main()
