"""These loops in PyTorch, in f64. Prints reference.json, or with --check compares it."""

import copy
import json
import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

torch.set_default_dtype(torch.float64)
CASES = []


def case(function):
    CASES.append(function)
    return function


def pattern(shape, seed):
    values = [
        0.8 * math.sin(0.37 * i * i + 1.3 * i + 2.1 * seed + 0.5) for i in range(math.prod(shape))
    ]
    return torch.tensor(values, dtype=torch.float32).double().reshape(shape)


def filled(module, seed=0):
    for position, param in enumerate(module.parameters()):
        param.data = pattern(param.shape, seed + position)
    return module


def batches(count):
    return [(pattern([5, 3], 100 + i), pattern([5, 2], 200 + i)) for i in range(count)]


def update(opt, loss, clip=None):
    opt.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_([p for group in opt.param_groups for p in group["params"]], clip)
    opt.step()


class Mlp(nn.Module):
    def __init__(self, inputs, outputs, seed=0):
        super().__init__()
        self.hidden, self.out = nn.Linear(inputs, 4), nn.Linear(4, outputs)
        filled(self, seed)

    def forward(self, x):
        return self.out(self.hidden(x).tanh())


def regress(make_optimizer, clip=None):
    model = Mlp(3, 2)
    opt = make_optimizer(model)
    for x, y in batches(4):
        update(opt, F.mse_loss(model(x), y), clip)
    return model.state_dict()


@case
def sgd():
    return regress(lambda model: torch.optim.SGD(model.parameters(), 0.1))


@case
def momentum():
    return regress(
        lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.05)
    )


@case
def nesterov():
    return regress(
        lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True),
        clip=0.3,
    )


@case
def adamw():
    return regress(lambda model: torch.optim.AdamW(model.parameters(), 0.05))


@case
def adamw_groups():
    def make(model):
        weights = {"params": [model.hidden.weight, model.out.weight]}
        biases = {"params": [model.hidden.bias, model.out.bias], "lr": 0.025, "weight_decay": 0}
        return torch.optim.AdamW(
            [weights, biases], 0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2
        )

    return regress(make, clip=0.3)


@case
def rmsprop():
    return regress(lambda model: torch.optim.RMSprop(model.parameters(), 0.01))


@case
def accumulation():
    model = filled(nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)))
    opt = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    texts = [[1, 4, 2], [6, 3, 3, 5, 1, 2], [2, 5], [4, 4, 1, 6, 3], [5, 1, 6, 2]]
    for start in range(0, len(texts), 2):
        window = texts[start : start + 2]
        tokens = torch.tensor([token for text in window for token in text[:-1]])
        following = torch.tensor([token for text in window for token in text[1:]])
        update(opt, F.cross_entropy(model(tokens), following), clip=0.8)
    return model.state_dict()


@case
def gan():
    generator, critic = Mlp(2, 3), Mlp(3, 1, seed=10)
    generator_opt = torch.optim.AdamW(generator.parameters(), 0.02, betas=(0.5, 0.9))
    critic_opt = torch.optim.SGD(critic.parameters(), 0.05)
    for real, noise in batches(3):
        fake = generator(noise)
        between = torch.lerp(real, fake.detach(), pattern([5, 1], 7).abs()).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()
        update(critic_opt, critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty)
        update(generator_opt, -critic(fake).mean(), clip=0.1)
    return nn.Sequential(generator, critic).state_dict()


def truncated(layer, outputs, detach):
    opt, state = torch.optim.SGD(filled(layer).parameters(), 0.5), None
    for i in range(3):
        output, state = layer(pattern([4, 2, 3], 100 + i), state)
        update(opt, F.mse_loss(output, pattern([4, 2, outputs], 200 + i)))
        state = detach(state)
    return layer.state_dict()


@case
def lstm():
    return truncated(
        nn.LSTM(3, 2, num_layers=2), 2, lambda state: tuple(part.detach() for part in state)
    )


@case
def gru():
    return truncated(
        nn.GRU(3, 2, num_layers=2, bidirectional=True, batch_first=True), 4, torch.detach
    )


@case
def cells():
    both = filled(nn.Sequential(nn.LSTMCell(3, 2), nn.GRUCell(2, 2)))
    opt, lower, upper, data = torch.optim.SGD(both.parameters(), 0.5), None, None, batches(5)
    for start in range(0, len(data), 3):
        loss = 0
        for x, y in data[start : start + 3]:
            lower = both[0](x, lower)
            upper = both[1](lower[0], upper)
            loss = loss + F.mse_loss(upper, y)
        update(opt, loss)
        lower, upper = tuple(part.detach() for part in lower), upper.detach()
    return both.state_dict()


@case
def maml():
    model = filled(nn.Sequential(Mlp(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)))
    opt, data = torch.optim.SGD(model.parameters(), 0.1), batches(8)

    def loss(params, batch):
        return F.mse_loss(torch.func.functional_call(model, params, batch[0]), batch[1])

    for start in (0, 4):
        total = 0
        for support, query in (data[start : start + 2], data[start + 2 : start + 4]):
            fast = dict(model.named_parameters())
            for _ in range(2):
                grads = torch.autograd.grad(
                    loss(fast, support), list(fast.values()), create_graph=True
                )
                fast = {
                    name: value - 0.1 * grad
                    for (name, value), grad in zip(fast.items(), grads, strict=True)
                }
            total = total + loss(fast, query)
        update(opt, total / 2)
    return model.state_dict()


@case
def sam():
    model = Mlp(3, 2)
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in batches(3):
        grads = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        worst = {
            name: p + 0.2 * grad / norm
            for (name, p), grad in zip(model.named_parameters(), grads, strict=True)
        }
        update(opt, F.mse_loss(torch.func.functional_call(model, worst, x), y))
    return model.state_dict()


@case
def mean_teacher():
    student = filled(nn.Sequential(nn.BatchNorm1d(3), Mlp(3, 2)))
    teacher = copy.deepcopy(student).eval()
    opt = torch.optim.SGD(student.parameters(), 0.1)
    for x, y in batches(4):
        guess = student(x)
        update(opt, F.mse_loss(guess, y) + F.mse_loss(guess, teacher(x).detach()))
        for own, other in zip(
            teacher.state_dict().values(), student.state_dict().values(), strict=True
        ):
            own.copy_(torch.lerp(own, other, 0.25) if own.is_floating_point() else other)
    return nn.Sequential(student, teacher).state_dict()


@case
def distillation():
    student, teacher = Mlp(3, 2), Mlp(3, 2, seed=10)
    opt = torch.optim.AdamW(student.parameters(), 0.05)
    for x, _ in batches(3):
        update(opt, F.cross_entropy(student(x) / 2, (teacher(x).detach() / 2).softmax(-1)))
    return student.state_dict()


@case
def batch_norm():
    norm = filled(nn.BatchNorm1d(3))
    model = nn.Sequential(filled(nn.Linear(2, 2), 10), norm)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for i in range(3):
        update(opt, F.mse_loss(model(pattern([4, 3, 2], 100 + i)), pattern([4, 3, 2], 200 + i)))
    return model.state_dict() | {"output": model.eval()(pattern([1, 3, 2], 300))}


@case
def forces():
    model = Mlp(3, 1)
    opt = torch.optim.SGD(model.parameters(), 0.1)

    def loss(i):
        positions = pattern([5, 3], 100 + i).requires_grad_()
        (slopes,) = torch.autograd.grad(model(positions).sum(), positions, create_graph=True)
        return F.mse_loss(-slopes, pattern([5, 3], 200 + i))

    for i in range(3):
        update(opt, loss(i))
    return model.state_dict() | {"output": sum(loss(i) for i in range(3)) / 3}


def rounded(tensor):
    return [float(f"{value:.8g}") for value in tensor.flatten().tolist()]


def main():
    results = {
        run.__name__: {name: rounded(tensor) for name, tensor in run().items()} for run in CASES
    }
    if sys.argv[1:] == ["--check"]:
        stored = json.loads(Path(__file__).with_name("reference.json").read_text())
        torch.testing.assert_close(results, stored, rtol=0, atol=1e-6)
    else:
        lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in results.items())
        print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
