"""What a workload is given, and what it gives to be measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
Batch = Sequence[Tensor]


@dataclass(frozen=True)
class Setup:
    device: str
    tiny: bool
    layers: int | None
    lengths: Path | None
    compiled: bool = False
    captured: bool = False
    # The job is built only to be compiled, beside others that share the GPU.
    rehearsing: bool = False

    def pick(self, full: T, tiny: T) -> T:
        return tiny if self.tiny else full

    def depth(self, full: int) -> int:
        return self.layers or self.pick(full, min(full, 2))

    def depth_by_block(self, full: int) -> int:
        """For a model whose blocks compile one by one. Only the first can differ from the rest."""
        return min(self.depth(full), 2) if self.rehearsing else self.depth(full)

    def compile(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.compile(function, dynamic=False) if self.compiled else function

    def compile_each(self, blocks: nn.ModuleList) -> None:
        if self.compiled:
            for block in blocks:
                block.compile(dynamic=False)

    def batches(self, draw: Callable[[], Batch]) -> list[Batch]:
        """The batches that a language model takes in turn."""
        return [draw() for _ in range(self.pick(4, 1))]

    def adamw(self, model: nn.Module, rate: float, **options: Any) -> torch.optim.Optimizer:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.optim.AdamW(weights, rate, fused=True, capturable=self.captured, **options)


@dataclass
class Job:
    model: nn.Module
    # Takes a batch, and gives the loss if it trains. It reads nothing back, so it can be captured.
    step: Callable[..., Tensor | None]
    batches: list[Batch]


def training(
    setup: Setup,
    optimizer: torch.optim.Optimizer,
    loss_of: Callable[..., Tensor],
    *,
    bf16: bool = True,
    clip: float | None = None,
) -> Callable[..., Tensor]:
    weights = optimizer.param_groups[0]["params"]

    def step(*batch: Tensor) -> Tensor:
        # A graph must not keep the casts that autocast has cached.
        with torch.autocast(setup.device, torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = loss_of(*batch)
        loss.backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(weights, clip)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    return step


def pictures(rows: int, side: int) -> Tensor:
    return torch.randn(rows, 3, side, side).contiguous(memory_format=torch.channels_last)


def check_stream(x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise TypeError(f"the residual stream is {x.dtype}, and stepscope's is {dtype}")
