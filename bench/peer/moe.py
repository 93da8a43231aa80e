"""A mixture of experts that drops no token. Grouped products keep the routing on the device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .mlp import normal

CHOICES = 2


class Moe(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.router = normal(experts, width)
        self.gate, self.up = normal(experts, hidden, width), normal(experts, hidden, width)
        self.down = normal(experts, width, hidden)

    def forward(self, states: Tensor) -> Tensor:
        x = states.flatten(0, 1).bfloat16()
        scores, chosen = functional.linear(x, self.router).float().topk(CHOICES, -1)
        weights, chosen = scores.softmax(-1), chosen.flatten()

        # Each choice gets a slot in a list that is sorted by expert.
        experts = torch.arange(self.router.size(0), device=x.device)
        is_chosen = (chosen == experts[:, None]).long()
        place_in_queue = ((is_chosen.cumsum(1) - 1) * is_chosen).sum(0)
        counts = is_chosen.sum(1)
        ends = counts.cumsum(0)
        slots = (ends - counts)[chosen] + place_in_queue
        owners = torch.arange(chosen.size(0), device=x.device) // CHOICES
        queues = x.index_select(0, torch.zeros_like(slots).scatter_add(0, slots, owners))
        offsets = ends.int()

        def product(rows: Tensor, stacked: Tensor) -> Tensor:
            return functional.grouped_mm(rows, stacked.bfloat16().mT, offs=offsets)

        hidden = functional.silu(product(queues, self.gate)) * product(queues, self.up)
        by_token = product(hidden, self.down).index_select(0, slots).unflatten(0, (-1, CHOICES))
        return (by_token * weights[..., None]).sum(1).to(states.dtype).view(states.shape)
