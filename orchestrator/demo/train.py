"""Train the demo network on scikit-learn's digits, and write it and its data beside this file.

    pip install torch scikit-learn && python orchestrator/demo/train.py

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0). The evaluation images are never trained on.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

CHANNEL_COUNT = 64
EPOCH_COUNT = 20
EVALUATION_IMAGE_COUNT = 700


def create_conv_layers(in_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, CHANNEL_COUNT, 3, padding=1, bias=False), nn.BatchNorm2d(CHANNEL_COUNT)]


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *create_conv_layers(CHANNEL_COUNT), nn.ReLU(), *create_conv_layers(CHANNEL_COUNT)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + x)


def train_network(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    stem = [*create_conv_layers(1), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNEL_COUNT, 10)]
    network = nn.Sequential(*stem, ResidualBlock(), ResidualBlock(), ResidualBlock(), *head)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    batches = [batch for _ in range(EPOCH_COUNT) for batch in torch.randperm(len(images)).split(64)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    evaluation, training = slice(EVALUATION_IMAGE_COUNT), slice(EVALUATION_IMAGE_COUNT, None)
    network = train_network(torch.from_numpy(images[training]), torch.from_numpy(labels[training]))

    output_directory = Path(__file__).parent
    np.savez_compressed(output_directory / "digits-calib.npz", image=images[training])
    np.savez_compressed(
        output_directory / "digits-eval.npz", image=images[evaluation], labels=labels[evaluation]
    )
    torch.onnx.export(
        network,
        (torch.from_numpy(images[:1]),),
        output_directory / "digits.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=13,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
