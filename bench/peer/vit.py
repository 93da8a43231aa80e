"""ViT-B/16 with a bf16 residual stream, compiled as a whole."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, pictures, training
from .transformer import Block, Norm, run_blocks

PATCH = 16


class Vit(nn.Module):
    def __init__(self, side: int, width: int, layers: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, PATCH)
        self.class_token = nn.Parameter(1e-6 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (side // PATCH) ** 2 + 1, width))
        self.blocks = nn.ModuleList(
            Block(width, width // 64, causal=False, gelu="none") for _ in range(layers)
        )
        self.norm, self.head = Norm(width), nn.Linear(width, 1000)
        # As torch.nn's transformer layers start, and so ours.
        for block in self.blocks:
            nn.init.xavier_uniform_(block.project.weight)
            nn.init.zeros_(block.project.bias)
            nn.init.zeros_(block.merge.bias)

    def forward(self, x: Tensor, classes: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2)
        embedded = torch.cat([self.class_token.expand(x.size(0), -1, -1), tokens], 1)
        states = run_blocks(self.blocks, embedded + self.positions, torch.bfloat16)
        return functional.cross_entropy(self.head(self.norm(states)[:, 0]), classes)


def job(setup: Setup) -> Job:
    rows, side, width = setup.pick((128, 224, 768), (4, 32, 64))
    model = Vit(side, width, setup.depth(12)).to(memory_format=torch.channels_last)
    step = training(setup, setup.adamw(model, 1e-4), setup.compile(model))
    return Job(model, step, [(pictures(rows, side), torch.randint(1000, (rows,)))])
