"""A network that solves Burgers' equation in plain f32, trained through its second derivative."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, training

WIDTH = 64
VISCOSITY = 0.01 / math.pi


class Pinn(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        layers = []
        for layer in range(depth):
            layers += [nn.Linear(WIDTH if layer else 2, WIDTH), nn.Tanh()]
        self.layers = nn.Sequential(*layers, nn.Linear(WIDTH, 1))

    def forward(self, x: Tensor, t: Tensor, start: Tensor, wanted: Tensor) -> Tensor:
        def value(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
            u = self.layers(torch.cat([x, t], 1))
            return u.sum(), u

        def slope(x: Tensor, t: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
            (u_x, u_t), u = torch.func.grad(value, (0, 1), has_aux=True)(x, t)
            return u_x.sum(), (u, u_x, u_t)

        # Compiled code has no double backward, but the compiler can trace torch.func.
        if torch.compiler.is_compiling():
            u_xx, (u, u_x, u_t) = torch.func.grad(slope, has_aux=True)(x, t)
        else:
            x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
            total, u = value(x, t)
            u_x, u_t = torch.autograd.grad(total, (x, t), create_graph=True)
            (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        residual = u_t + u * u_x - VISCOSITY * u_xx
        return residual.square().mean() + functional.mse_loss(self.layers(start), wanted)


def job(setup: Setup) -> Job:
    torch.backends.cuda.matmul.allow_tf32 = False
    count, model = setup.pick(20_000, 100), Pinn(setup.depth(8))
    x, t, places = 2 * torch.rand(count, 1) - 1, torch.rand(count, 1), 2 * torch.rand(200, 1) - 1
    start, wanted = torch.cat([places, torch.zeros_like(places)], 1), -(math.pi * places).sin()
    optimizer = setup.adamw(model, 1e-3, weight_decay=0.0)
    step = training(setup, optimizer, setup.compile(model), bf16=False)
    return Job(model, step, [(x, t, start, wanted)])
