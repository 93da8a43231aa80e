"""Llamas, compiled a block at a time, and the head together with the loss."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from .job import Batch, Job, Setup, check_stream, training
from .mlp import Mlp, Projection, normal
from .moe import Moe


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    rotary_base: float
    rows: int
    length: int
    # Of the weights, and so of the residual stream.
    dtype: torch.dtype = torch.float32
    rank: int = 0
    experts: int = 0
    recomputes: bool = False
    # The length of the documents that are packed into each row.
    documents: int = 0

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def under(self, setup: Setup) -> "Config":
        full = replace(self, layers=setup.depth_by_block(self.layers))
        narrow = replace(full, vocabulary=512, width=64, hidden=128, heads=4, key_heads=2)
        return setup.pick(full, replace(narrow, rows=min(self.rows, 2), length=16))


LLAMA_360M = Config(49_152, 960, 2560, 32, 15, 5, 1e5, rows=8, length=2048)
LLAMA_1B_LORA = Config(
    128_256, 2048, 8192, 16, 32, 8, 5e5, rows=4, length=2048, dtype=torch.bfloat16, rank=16
)
LLAMA_1B = replace(LLAMA_1B_LORA, dtype=torch.float32, rank=0)
LLAMA_PACKED = replace(LLAMA_1B_LORA, rows=1, length=8192, documents=512)
LLAMA_LONG = replace(LLAMA_1B_LORA, rows=1, length=32_768, recomputes=True)
MOE = Config(32_000, 768, 2048, 8, 12, 12, 1e4, rows=8, length=1024, experts=8)


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    # Where the step's tokens go, and for a single token, which slots it sees.
    positions: Tensor
    seen: Tensor | None


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def attend(q: Tensor, k: Tensor, v: Tensor, context: Cache | BlockMask | None) -> Tensor:
    if isinstance(context, BlockMask):
        packed = flex_attention(q, k, v, block_mask=context, enable_gqa=True)
        assert isinstance(packed, Tensor)
        return packed.transpose(1, 2).flatten(2)
    if context is not None:
        context.keys[:, :, context.positions] = k
        context.values[:, :, context.positions] = v
        if context.seen is not None:
            # With a group's heads as the queries, a fused kernel takes the mask.
            grouped = q.reshape(q.size(0), k.size(1), -1, q.size(3))
            mixed = functional.scaled_dot_product_attention(
                grouped, context.keys, context.values, attn_mask=context.seen
            )
            return mixed.reshape(q.size(0), 1, -1)
    mixed = functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=k.size(1) != q.size(1)
    )
    return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, rank, dtype = config.width, config.rank, config.dtype
        self.head_size, key_width = config.head_size, config.key_heads * config.head_size
        self.attention_norm = nn.Parameter(torch.ones(width, dtype=dtype))
        self.mlp_norm = nn.Parameter(torch.ones(width, dtype=dtype))
        self.query, self.key, self.value, self.merge = (
            Projection(width, outputs, rank, dtype)
            for outputs in (width, key_width, key_width, width)
        )
        self.mlp = (
            Moe(width, config.hidden, config.experts)
            if config.experts
            else Mlp(width, config.hidden, rank, dtype)
        )

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, context: Cache | BlockMask | None = None
    ) -> Tensor:
        h = rms_norm(x, self.attention_norm)
        q, k, v = (
            projection(h).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        x = x + self.merge(attend(rotate(q, cos, sin), rotate(k, cos, sin), v, context))
        return x + self.mlp(rms_norm(x, self.mlp_norm))


class Llama(nn.Module):
    def __init__(self, config: Config, positions: int) -> None:
        super().__init__()
        self.embedding = normal(config.vocabulary, config.width, dtype=config.dtype)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.Parameter(torch.ones(config.width, dtype=config.dtype))
        rates = config.rotary_base ** (-torch.arange(0, config.head_size, 2) / config.head_size)
        angles = torch.outer(torch.arange(positions).float(), rates).repeat(1, 2)
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        for name, weight in self.named_parameters():
            weight.requires_grad_(config.rank == 0 or "lora_" in name)


def score(x: Tensor, norm: Tensor, embedding: Tensor, following: Tensor) -> Tensor:
    logits = functional.linear(rms_norm(x, norm), embedding)
    return functional.cross_entropy(logits.flatten(0, 1).float(), following.flatten())


def packing(config: Config, device: str) -> BlockMask:
    ids = torch.arange(config.length) // config.documents

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (ids[query] == ids[key])

    return create_block_mask(sees, None, None, config.length, config.length, device)


def job(config: Config, setup: Setup) -> Job:
    config = config.under(setup)
    model, head = Llama(config, config.length), setup.compile(score)
    setup.compile_each(model.blocks)
    mask = packing(config, setup.device) if config.documents else None

    def loss_of(tokens: Tensor, following: Tensor) -> Tensor:
        x = functional.embedding(tokens, model.embedding)
        for block in model.blocks:
            if config.recomputes:
                # Nothing here is random, and a capture cannot read the generator's state.
                x = checkpoint(
                    block, x, model.cos, model.sin, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = block(x, model.cos, model.sin, mask)
        check_stream(x, config.dtype)
        return head(x, model.norm, model.embedding, following)

    def draw() -> Batch:
        text = torch.randint(1, config.vocabulary, (config.rows, config.length + 1))
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    step = training(setup, setup.adamw(model, 1e-4), loss_of, clip=1.0)
    return Job(model, step, setup.batches(draw))
