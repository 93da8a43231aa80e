"""Drawing tokens from the logits of a large vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .job import Job, Setup


def top_k(logits: Tensor) -> Tensor:
    best, tokens = logits.topk(50, -1)
    return tokens.gather(1, best.softmax(-1).multinomial(1))


def top_p(logits: Tensor) -> Tensor:
    chances, tokens = logits.softmax(-1).sort(-1, descending=True)
    kept = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0.0)
    return tokens.gather(1, kept.multinomial(1))


def job(sampler: Callable[[Tensor], Tensor], setup: Setup) -> Job:
    logits, sample = torch.randn(16, setup.pick(128_256, 512)) * 3, setup.compile(sampler)

    def step() -> None:
        sample(logits)

    return Job(nn.Module(), step, [()])
