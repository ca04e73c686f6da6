"""ResNet-18 and ResNet-20, with the parameter names of their published checkpoints. Inputs are RGB in 0..1."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        projection = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, stem, pool, widths, depth, classes, statistics):
        super().__init__()
        self.mean, self.std = (torch.tensor(values).reshape(1, 3, 1, 1) for values in statistics)
        self.conv1, self.bn1, self.pool, self.stages = stem, nn.BatchNorm2d(widths[0]), pool, []
        for inputs, width in zip([widths[0], *widths], widths, strict=False):
            self.stages.append(nn.Sequential(Block(inputs, width), *(Block(width, width) for _ in range(depth - 1))))
            self.add_module(f"layer{len(self.stages)}", self.stages[-1])
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, images):
        x = self.pool(self.bn1(self.conv1((images - self.mean) / self.std)).relu())
        for stage in self.stages:
            x = stage(x)
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def resnet18():
    stem, statistics = nn.Conv2d(3, 64, 7, 2, 3, bias=False), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return ResNet(stem, nn.MaxPool2d(3, 2, 1), [64, 128, 256, 512], 2, 1000, statistics)


def resnet20():
    stem, statistics = nn.Conv2d(3, 16, 3, 1, 1, bias=False), ([0.491, 0.482, 0.447], [0.247, 0.243, 0.262])
    return ResNet(stem, nn.Identity(), [16, 32, 64], 3, 10, statistics)
