"""A diffusion model's UNet, compiled as a whole with the drawing of its noise."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, pictures, training

GROUPS = 32
NOISE_LEVELS = 1000
WIDTHS = [1, 2, 2, 2]
ATTENDING_LEVEL = 2


def conv3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.project(tokens).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.merge(mixed).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: int, attends: bool) -> None:
        super().__init__()
        self.first_norm, self.first = nn.GroupNorm(GROUPS, inputs), conv3(inputs, outputs)
        self.time = nn.Linear(time, outputs)
        self.second_norm, self.second = nn.GroupNorm(GROUPS, outputs), conv3(outputs, outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.attention = Attention(outputs) if attends else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.first(functional.silu(self.first_norm(x))) + self.time(time)[:, :, None, None]
        h = self.second(functional.dropout(functional.silu(self.second_norm(h)), 0.1))
        return self.attention(h + self.shortcut(x))


class Level(nn.Module):
    def __init__(self, blocks: list[Block], resample: nn.Conv2d | None) -> None:
        super().__init__()
        self.blocks, self.resample = nn.ModuleList(blocks), resample


class Unet(nn.Module):
    def __init__(self, base: int, depth: int) -> None:
        super().__init__()
        time, widths = 4 * base, [multiple * base for multiple in WIDTHS]
        self.frequencies = (torch.arange(base // 2) * -math.log(10_000) / (base // 2)).exp()
        self.signal = (1 - torch.linspace(1e-4, 0.02, NOISE_LEVELS)).cumprod(0)
        self.time = nn.Sequential(
            nn.Linear(base, time), nn.SiLU(), nn.Linear(time, time), nn.SiLU()
        )
        self.stem, self.down, self.up = conv3(3, base), nn.ModuleList(), nn.ModuleList()
        inputs, skips = base, [base]
        for level, width in enumerate(widths):
            blocks = []
            for _ in range(depth):
                blocks.append(Block(inputs, width, time, level == ATTENDING_LEVEL))
                inputs = width
            shrinks = level + 1 < len(widths)
            skips += [width] * (depth + shrinks)
            self.down.append(Level(blocks, conv3(width, width, 2) if shrinks else None))
        self.middle = nn.ModuleList(Block(inputs, inputs, time, first) for first in (True, False))
        for level, width in reversed(list(enumerate(widths))):
            blocks = []
            for _ in range(depth + 1):
                blocks.append(Block(inputs + skips.pop(), width, time, level == ATTENDING_LEVEL))
                inputs = width
            self.up.append(Level(blocks, conv3(width, width) if level > 0 else None))
        self.head = nn.Sequential(nn.GroupNorm(GROUPS, base), nn.SiLU(), conv3(base, 3))

    def predict(self, x: Tensor, noise_levels: Tensor) -> Tensor:
        angles = noise_levels.float()[:, None] * self.frequencies
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        h = self.stem(x)
        skips = [h]
        for level in self.down:
            for block in level.blocks:
                h = block(h, time)
                skips.append(h)
            if level.resample is not None:
                h = level.resample(h)
                skips.append(h)
        for block in self.middle:
            h = block(h, time)
        for level in self.up:
            for block in level.blocks:
                h = block(torch.cat([h, skips.pop()], 1), time)
            if level.resample is not None:
                h = level.resample(functional.interpolate(h, scale_factor=2.0, mode="nearest"))
        return self.head(h)

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.randint(NOISE_LEVELS, (x.size(0),), device=x.device)
        noise, share = torch.randn_like(x), self.signal[levels].view(-1, 1, 1, 1)
        noisy = share.sqrt() * x + (1 - share).sqrt() * noise
        return functional.mse_loss(self.predict(noisy, levels).float(), noise)


def job(setup: Setup) -> Job:
    rows, side, base, depth = setup.pick((64, 64, 128, 2), (2, 8, 32, 1))
    model = Unet(base, setup.depth(depth)).to(memory_format=torch.channels_last)
    step = training(setup, setup.adamw(model, 2e-4), setup.compile(model), clip=1.0)
    return Job(model, step, [(pictures(rows, side),)])
