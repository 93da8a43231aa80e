"""A Llama that writes one token a step, with a cache of keys and values."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from .job import Job, Setup
from .llama import LLAMA_360M, Cache, Llama, rms_norm

# The length is the prompt's. The cache has room for as many tokens again.
DECODE = replace(LLAMA_360M, dtype=torch.bfloat16, rows=16, length=128)


def job(setup: Setup) -> Job:
    config = DECODE.under(setup)
    slots = torch.arange(2 * config.length)
    model = Llama(config, len(slots))
    shape = (config.rows, config.key_heads, len(slots), config.head_size)
    kept = [[torch.zeros(shape, dtype=config.dtype) for _ in range(2)] for _ in model.blocks]

    @torch.no_grad()
    def next_token(tokens: Tensor, positions: Tensor, seen: Tensor | None) -> Tensor:
        x = functional.embedding(tokens, model.embedding)
        cos, sin = model.cos[positions], model.sin[positions]
        for block, (keys, values) in zip(model.blocks, kept, strict=True):
            x = block(x, cos, sin, Cache(keys, values, positions, seen))
        logits = functional.linear(rms_norm(x[:, -1], model.norm), model.embedding)
        return logits.argmax(-1, keepdim=True)

    prompt = torch.randint(1, config.vocabulary, (config.rows, config.length))
    token = next_token(prompt, slots[: config.length], None)
    position = torch.tensor([config.length])
    setup.compile_each(model.blocks)

    def step() -> None:
        token.copy_(next_token(token, position, (slots <= position).view(1, 1, 1, -1)))
        # A full cache goes back to the end of the prompt.
        position.add_(1).remainder_(config.length).add_(config.length)

    return Job(model, step, [()])
