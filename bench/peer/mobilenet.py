"""MobileNetV2, compiled whole."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, pictures, training

# Each stage's expansion, channels, blocks and stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        widen = [normed(inputs, width, 1), nn.ReLU6(True)] if width > inputs else []
        depthwise = [normed(width, width, 3, stride, width), nn.ReLU6(True)]
        self.layers = nn.Sequential(*widen, *depthwise, normed(width, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return y + x if y.shape == x.shape else y


class Mobilenet(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        layers, inputs = [normed(3, 32, 3, 2), nn.ReLU6(True)], 32
        for expansion, outputs, blocks, stride in STAGES:
            for block in range(setup.depth(blocks)):
                layers.append(Block(inputs, inputs * expansion, outputs, 1 if block else stride))
                inputs = outputs
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
        self.layers = nn.Sequential(*layers, normed(inputs, 1280, 1), nn.ReLU6(True), *head)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(x), classes)


def job(setup: Setup) -> Job:
    rows, side = setup.pick((128, 224), (4, 64))
    model = Mobilenet(setup).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    step = training(setup, optimizer, setup.compile(model))
    return Job(model, step, [(pictures(rows, side), torch.randint(1000, (rows,)))])
