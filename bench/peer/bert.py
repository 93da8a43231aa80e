"""BERT-base as a classifier of padded sentences, compiled a block at a time."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Batch, Job, Setup, check_stream, training
from .mlp import normal

PADDING = 0
DROPOUT = 0.1
EPS = 1e-12


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.merge = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, EPS), nn.LayerNorm(width, EPS)

    def forward(self, x: Tensor, seen: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, seen, dropout_p=DROPOUT)
        mixed = self.merge(mixed.transpose(1, 2).flatten(2))
        x = self.attention_norm(x + functional.dropout(mixed, DROPOUT))
        change = self.down(functional.gelu(self.up(x)))
        return self.mlp_norm(x + functional.dropout(change, DROPOUT))


class Bert(nn.Module):
    def __init__(self, width: int, vocabulary: int, layers: int) -> None:
        super().__init__()
        self.words, self.positions = normal(vocabulary, width), normal(512, width)
        self.segments, self.norm = normal(2, width), nn.LayerNorm(width, EPS)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.pool, self.head = linear(width, width), linear(width, 2)

    def forward(self, tokens: Tensor, classes: Tensor) -> Tensor:
        embedded = (
            functional.embedding(tokens, self.words)
            + self.positions[: tokens.size(1)]
            + functional.embedding(torch.zeros_like(tokens), self.segments)
        )
        x = functional.dropout(self.norm(embedded), DROPOUT)
        seen = (tokens != PADDING)[:, None, None]
        for block in self.blocks:
            x = block(x, seen)
        check_stream(x, torch.float32)
        logits = self.head(functional.dropout(self.pool(x[:, 0]).tanh(), DROPOUT))
        return functional.cross_entropy(logits.float(), classes)


def job(setup: Setup) -> Job:
    rows, length, width, vocabulary = setup.pick((64, 128, 768, 30_522), (4, 16, 128, 512))
    model = Bert(width, vocabulary, setup.depth_by_block(12))
    setup.compile_each(model.blocks)

    def draw() -> Batch:
        lengths = torch.randint(length // 4, length + 1, (rows, 1))
        tokens = torch.randint(1, vocabulary, (rows, length))
        padded = tokens.masked_fill(torch.arange(length) >= lengths, PADDING)
        return padded, torch.randint(2, (rows,))

    step = training(setup, setup.adamw(model, 1e-4), model, clip=1.0)
    return Job(model, step, setup.batches(draw))
