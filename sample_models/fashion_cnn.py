"""A small residual CNN for Fashion-MNIST. Its weights are in `fashion_cnn.safetensors`."""

import torch
from torch import nn


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _conv_norm(channels, channels)
        self.second = _conv_norm(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.second(self.first(x).relu()))


class FashionCNN(nn.Module):
    """Takes `[N, 1, 28, 28]` pixels in 0..1 and returns `[N, 10]` logits."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv_norm(1, 16)
        self.down1 = _conv_norm(16, 32, stride=2)
        self.block1 = Residual(32)
        self.down2 = _conv_norm(32, 64, stride=2)
        self.block2 = Residual(64)
        self.classifier = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.block1(self.down1(self.stem(images).relu()).relu())
        x = self.block2(self.down2(x).relu())
        logits: torch.Tensor = self.classifier(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits
