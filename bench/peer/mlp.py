"""A Llama's projections, with or without LoRA, and the SwiGLU that is made of them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LORA_SCALE = 2.0


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype).normal_(std=0.02))


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.adapted = normal(outputs, inputs, dtype=dtype), rank > 0
        if self.adapted:
            self.lora_down = normal(rank, inputs)
            self.lora_up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight)
        if not self.adapted:
            return y
        change = functional.linear(functional.linear(x, self.lora_down), self.lora_up)
        return y + change * LORA_SCALE


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate = Projection(width, hidden, rank, dtype)
        self.up = Projection(width, hidden, rank, dtype)
        self.down = Projection(hidden, width, rank, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))
