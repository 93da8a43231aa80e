"""A GPT with learned positions and a tied head, compiled as a whole."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, training
from .transformer import Block, Norm, run_blocks


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    rows: int


GPT2 = Size(12, 12, 768, 1024, 50_304, 16)
SMALL = Size(4, 4, 128, 64, 256, 32)
TINY = Size(2, 2, 64, 16, 256, 2)


class Gpt(nn.Module):
    def __init__(self, size: Size, layers: int, stream: torch.dtype) -> None:
        super().__init__()
        self.stream = stream
        self.tokens = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.context, size.width))
        self.blocks = nn.ModuleList(
            Block(size.width, size.heads, causal=True, gelu="tanh") for _ in range(layers)
        )
        self.norm = Norm(size.width)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                depth = 2 * layers if name.endswith(("merge", "down")) else 1
                nn.init.normal_(layer.weight, std=0.02 / depth**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        embedded = functional.embedding(tokens, self.tokens) + self.positions
        states = self.norm(run_blocks(self.blocks, embedded, self.stream))
        logits = functional.linear(states, self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


def job(size: Size, stream: torch.dtype, setup: Setup) -> Job:
    size = setup.pick(size, TINY)
    model = Gpt(size, setup.depth(size.layers), stream)
    optimizer = setup.adamw(model, 3e-4)
    step = training(setup, optimizer, setup.compile(model), bf16=stream == torch.bfloat16, clip=1.0)
    batch = [torch.randint(size.vocabulary, (size.rows, size.context)) for _ in range(2)]
    return Job(model, step, [batch])
