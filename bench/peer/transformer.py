"""The pre-norm block of the GPTs and the ViT, which keeps the type of its residual stream."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import check_stream


class Norm(nn.LayerNorm):
    """Gives its input's type, where autocast would give f32."""

    def forward(self, x: Tensor) -> Tensor:
        shape = self.normalized_shape
        if torch.compiler.is_compiling():
            # The compiler fuses these casts into the norm.
            return functional.layer_norm(x.float(), shape, self.weight, self.bias).to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return functional.layer_norm(x, shape, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, *, causal: bool, gelu: str) -> None:
        super().__init__()
        self.heads, self.causal, self.gelu = heads, causal, gelu
        self.attention_norm, self.mlp_norm = Norm(width), Norm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        thirds = self.project(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (third.unflatten(-1, (self.heads, -1)).transpose(1, 2) for third in thirds)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate=self.gelu))


def run_blocks(blocks: nn.ModuleList, embedded: Tensor, stream: torch.dtype) -> Tensor:
    x = embedded.to(stream)
    for block in blocks:
        x = block(x)
        check_stream(x, stream)
    return x
