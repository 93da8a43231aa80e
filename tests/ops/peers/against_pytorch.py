"""Reads stepscope's results as JSON, computes each in PyTorch, and lists those that differ."""

import json
import math
import sys
import warnings

import torch
import torch.nn.functional as F

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 5e-5, torch.float64: 1e-9}


def joined(parts):
    return torch.cat([joined(x) if isinstance(x, tuple) else x.flatten() for x in parts])


def future(x):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)


def rotary(x, positions, features=None, base=1e4, interleaved=False):
    """Multiplies each pair of features, as a complex number, by one of length 1."""
    features = features or x.size(-1)
    half, own = features // 2, x[..., :features]
    angles = positions[..., None] * base ** -(torch.arange(half).double() / half)
    sides = (own[..., ::2], own[..., 1::2]) if interleaved else own.split(half, -1)
    turned = torch.complex(*sides) * torch.exp(1j * angles)
    sides = (turned.real, turned.imag)
    own = torch.stack(sides, -1).flatten(-2) if interleaved else torch.cat(sides, -1)
    return torch.cat([own.to(x.dtype), x[..., features:]], -1)


def projections(**sizes):
    return {name: torch.nn.Linear(*pair, bias=False) for name, pair in sizes.items()}


class SwiGlu(torch.nn.ModuleDict):
    def __init__(self, width, hidden):
        up, down = (width, hidden), (hidden, width)
        super().__init__(projections(gate_proj=up, up_proj=up, down_proj=down))

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class GroupedQueryAttention(torch.nn.ModuleDict):
    def __init__(self, width, heads, kv_heads):
        full, shared = (width, width), (width, width // heads * kv_heads)
        super().__init__(projections(q_proj=full, k_proj=shared, v_proj=shared, o_proj=full))
        self.size = width // heads

    def forward(self, x):
        q, k, v = (
            project(x).unflatten(-1, (-1, self.size)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (rotary(part, torch.arange(x.size(1))) for part in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


SCOPE = {
    "SwiGlu": SwiGlu,
    "GroupedQueryAttention": GroupedQueryAttention,
    "future": future,
    "rotary": rotary,
    "torch": torch,
    "nn": torch.nn,
    "F": F,
    "inf": math.inf,
    "sdpa": F.scaled_dot_product_attention,
    "joined": joined,
}


def decode(tensor):
    values = torch.tensor([float(x) for x in tensor["values"]], dtype=torch.float64)
    return values.reshape(tensor["shape"]).to(DTYPES[tensor["dtype"]])


def tracked(tensor):
    return tensor.requires_grad_(tensor.is_floating_point())


def compare(what, ours, theirs, tolerance, edge=False):
    """Yields a complaint unless the two agree. A NaN agrees only at an edge, with a NaN."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        yield f"{what} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        return
    ours, theirs = ours.double().flatten(), theirs.detach().double().flatten()
    close = torch.isclose(ours, theirs, tolerance, tolerance, equal_nan=edge)
    if not close.all():
        at = (~close).nonzero().flatten()[:6]
        yield f"{what} at {at.tolist()} is {ours[at].tolist()}, not {theirs[at].tolist()}"


def tolerance_of(tensors):
    return max(TOLERANCES.get(tensor.dtype, 0) for tensor in tensors)


def backward(result, record):
    if result.requires_grad:
        (result.double() * decode(record["weights"])).sum().backward()


def compare_gradient(what, ours, leaf, tolerance, edge=False, undefined=False):
    theirs = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    ours = torch.zeros_like(leaf) if ours is None else decode(ours)
    if edge:
        # At a NaN the gradient is a matter of convention, and ours may be the limit.
        ours = theirs.where(theirs.isnan() | leaf.isnan() | undefined, ours)
    yield from compare(f"the gradient of {what}", ours, theirs, tolerance, edge)


def check_op(record):
    inputs = [tracked(decode(x)) for x in record["inputs"]]
    result = eval(record["expression"], SCOPE | dict(zip(record["operands"], inputs, strict=True)))
    tolerance, edge = tolerance_of([result, *inputs]), not record["smooth"]
    yield from compare("the result", decode(record["result"]), result, tolerance, edge)
    backward(result, record)
    for name, ours, leaf in zip(record["operands"], record["gradients"], inputs, strict=True):
        undefined = result.isnan() if result.shape == leaf.shape else False
        yield from compare_gradient(name, ours, leaf, tolerance, edge, undefined)


def loaded(module, record):
    module.load_state_dict({name: decode(x) for name, x in record["state"].items()})
    return module


def compare_state(module, record):
    for name, theirs in module.state_dict().items():
        ours = decode(record["state_after"][name])
        yield from compare(name, ours, theirs, TOLERANCES[torch.float32])


def check_layer(record):
    module, tolerance = loaded(eval(record["module"], SCOPE), record), TOLERANCES[torch.float32]
    inputs = [tracked(decode(x)) for x in record["inputs"]]
    scope = SCOPE | dict(zip(record["operands"], inputs, strict=True), m=module)
    result = eval(record["expression"], scope)
    yield from compare("the result", decode(record["result"]), result, tolerance)
    backward(result, record)
    for name, ours, leaf in zip(record["operands"], record["gradients"], inputs, strict=True):
        yield from compare_gradient(name, ours, leaf, tolerance)
    for name, param in module.named_parameters():
        yield from compare_gradient(name, record["param_gradients"][name], param, tolerance)
    module.eval()
    result = eval(record["expression"], scope)
    yield from compare("the eval result", decode(record["eval_result"]), result, tolerance)
    yield from compare_state(module, record)


def check_optimizer(record):
    model = loaded(torch.nn.ModuleList(torch.nn.Linear(5, 5) for _ in range(2)), record)
    groups = {"weights": [m.weight for m in model], "biases": [m.bias for m in model]}
    optimizer, x = eval(record["optimizer"], vars(torch.optim) | groups), decode(record["input"])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for number in range(20):
        optimizer.zero_grad()
        y = model[0](x).tanh()
        F.mse_loss(model[1](y) if number % 3 == 1 else y, x).backward()
        if record["clip"]:
            torch.nn.utils.clip_grad_norm_(model.parameters(), record["clip"])
        optimizer.step()
        schedule.step()
    yield from compare_state(model, record)


def main():
    warnings.simplefilter("ignore")
    kind, records = sys.argv[1], json.load(sys.stdin)
    check = {"ops": check_op, "layers": check_layer, "optimizers": check_optimizer}[kind]
    failures = 0
    for record in records:
        try:
            complaints = list(check(record))
        except Exception as error:
            complaints = [f"PyTorch raised {error!r}"]
        failures += bool(complaints)
        for complaint in complaints:
            print(f"{record['name']}: {complaint}")
    matches = len(records) - failures
    print(f"{matches} of {len(records)} {kind} cases match PyTorch {torch.__version__}")
    sys.exit(failures > 0 or not records)


if __name__ == "__main__":
    main()
