"""ResNet-50, with the stride in each block's second convolution, compiled as a whole."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, pictures, training


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.narrow = normed_conv(inputs, width, 1)
        self.mix = normed_conv(width, width, 3, stride)
        self.widen = normed_conv(width, 4 * width, 1)
        self.shortcut = normed_conv(inputs, 4 * width, 1, stride) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.widen(self.mix(self.narrow(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


class Resnet(nn.Module):
    def __init__(self, base: int, depths: list[int]) -> None:
        super().__init__()
        layers = [normed_conv(3, base, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = base
        for stage, depth in enumerate(depths):
            for block in range(depth):
                stride = 2 if block == 0 and stage > 0 else 1
                layers.append(Bottleneck(inputs, base << stage, stride, projects=block == 0))
                inputs = 4 * base << stage
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
        self.layers = nn.Sequential(*layers, *head)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(x), classes)


def job(setup: Setup) -> Job:
    rows, side, base = setup.pick((128, 224, 64), (4, 32, 8))
    model = Resnet(base, [setup.depth(blocks) for blocks in (3, 4, 6, 3)])
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    step = training(setup, optimizer, setup.compile(model))
    return Job(model, step, [(pictures(rows, side), torch.randint(1000, (rows,)))])
