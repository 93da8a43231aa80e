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
    return torch.cat([part.flatten() for part in parts])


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


SCOPE = {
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
    result = eval(record["expression"], SCOPE | dict(zip(record["operands"], inputs)))
    tolerance, edge = tolerance_of([result, *inputs]), not record["smooth"]
    yield from compare("the result", decode(record["result"]), result, tolerance, edge)
    backward(result, record)
    for name, ours, leaf in zip(record["operands"], record["gradients"], inputs):
        undefined = result.isnan() if result.shape == leaf.shape else False
        yield from compare_gradient(name, ours, leaf, tolerance, edge, undefined)


def main():
    warnings.simplefilter("ignore")
    kind, records = sys.argv[1], json.load(sys.stdin)
    check = {"ops": check_op}[kind]
    failures = 0
    for record in records:
        try:
            complaints = list(check(record))
        except Exception as error:
            complaints = [f"PyTorch raised {error!r}"]
        failures += bool(complaints)
        for complaint in complaints:
            print(f"{record['name']}: {complaint}")
    print(f"{len(records) - failures} of {len(records)} {kind} cases match PyTorch {torch.__version__}")
    sys.exit(failures > 0 or not records)


if __name__ == "__main__":
    main()
