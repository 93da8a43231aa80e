"""Each optimizer's weights and state in PyTorch. Prints reference.json, or --check compares it."""

import json
import math
import sys
from pathlib import Path

import torch
from torch import optim

torch.set_default_dtype(torch.float64)

MATRICES = [[5, 3], [3, 6], [2, 2]]
SHAPES = [*MATRICES, [4], [2, 3, 2], []]
STEPS = 6
CASES = {
    "sgd": (optim.SGD, {}),
    "sgd_momentum": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "sgd_nesterov": (optim.SGD, {"momentum": 0.8, "nesterov": True}),
    "adam": (optim.Adam, {}),
    "adam_set": (optim.Adam, {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    "adamw": (optim.AdamW, {}),
    "adamw_set": (optim.AdamW, {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    "rms_prop": (optim.RMSprop, {}),
    "rms_prop_momentum": (optim.RMSprop, {"momentum": 0.5}),
    "rms_prop_set": (
        optim.RMSprop,
        {"alpha": 0.8, "eps": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    ),
    "adafactor": (optim.Adafactor, {}),
    "adafactor_set": (
        optim.Adafactor,
        {"beta2_decay": -0.5, "eps": (0.05, 0.55), "d": 1.1, "weight_decay": 0.1},
    ),
    "muon": (optim.Muon, {}),
    "muon_set": (
        optim.Muon,
        {
            "momentum": 0.5,
            "nesterov": False,
            "ns_coefficients": (1.875, -1.25, 0.375),
            "ns_steps": 2,
            "eps": 0.4,
            "adjust_lr_fn": "match_rms_adamw",
            "weight_decay": 0.3,
        },
    ),
}


def pattern(shape, seed):
    values = [
        0.8 * math.sin(0.37 * i * i + 1.3 * i + 2.1 * seed + 0.5) for i in range(math.prod(shape))
    ]
    return torch.tensor(values, dtype=torch.float32).double().reshape(shape)


def listed(tensor):
    return [float(f"{value:.10g}") for value in tensor.flatten().tolist()]


def train(name):
    """Cases that end in `_set` also clip, and give the first parameter a group of its own."""
    rule, settings = CASES[name]
    shapes = MATRICES if rule is optim.Muon else SHAPES
    params = [pattern(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
    is_set = name.endswith("_set")
    first = {"lr": 0.1, "weight_decay": 0.0} if is_set else {}
    opt = rule([{"params": params[:1], **first}, {"params": params[1:]}], lr=0.05, **settings)
    for number in range(STEPS):
        if number == 4:
            for group in opt.param_groups:
                group["lr"] *= 0.5
        opt.zero_grad()
        for seed, param in enumerate(params):
            if seed != 1 or number % 3 != 0:
                (param * pattern(param.shape, 10 * number + seed + 7)).sin().sum().backward()
        if is_set:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
    results = {str(seed): listed(param) for seed, param in enumerate(params)}
    for seed, param in enumerate(params):
        results |= {f"{seed}.{key}": listed(value) for key, value in opt.state[param].items()}
    return results


def sparse_adam():
    table = torch.nn.Embedding(8, 2, sparse=True, padding_idx=2)
    table.weight.data = pattern([8, 2], 0)
    table.weight.data[2] = 0
    opt = optim.SparseAdam(table.parameters(), lr=0.05, eps=1e-12)
    for number, picks in enumerate([[1, 5, 1, 2], [0, 5, 7, 7], [1, 2, 3, 3]]):
        opt.zero_grad()
        (table(torch.tensor(picks)) * pattern([4, 2], number + 1)).sin().sum().backward()
        opt.step()
    state = opt.state[table.weight]
    return {"weight": listed(table.weight)} | {
        f"weight.{key}": listed(state[key]) for key in ["exp_avg", "exp_avg_sq"]
    }


def main():
    results = {name: train(name) for name in CASES} | {"sparse_adam": sparse_adam()}
    if sys.argv[1:] == ["--check"]:
        stored = json.loads(Path(__file__).with_name("reference.json").read_text())
        for name, values in results.items():
            # Products in bf16 round differently from one processor to the next.
            tolerance = 1e-2 if name.startswith("muon") else 1e-8
            torch.testing.assert_close(values, stored[name], rtol=0, atol=tolerance)
    else:
        lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in results.items())
        print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
