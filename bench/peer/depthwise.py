"""One depthwise convolution, with the gradients of both its weight and its input."""

import torch
from torch import Tensor, nn

from .job import Job, Setup, training


class Depthwise(nn.Module):
    def __init__(self, rows: int, channels: int, side: int, kernel: int) -> None:
        super().__init__()
        self.image = nn.Parameter(torch.randn(rows, channels, side, side))
        self.conv = nn.Conv2d(channels, channels, kernel, 1, kernel // 2, 1, channels, bias=False)

    def forward(self) -> Tensor:
        return self.conv(self.image).square().mean()


def job(channels: int, kernel: int, setup: Setup) -> Job:
    rows, side = setup.pick((8, 56), (2, 8))
    model = Depthwise(rows, channels, side, kernel).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    return Job(model, training(setup, optimizer, setup.compile(model), bf16=False), [()])
