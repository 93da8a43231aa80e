"""PyTorch's side of the benchmark. It prints one JSON object.

Each choice favours PyTorch: fused AdamW, one batch that stays on the GPU, a constant learning rate,
the median of several timings, and no cuDNN attention where each new shape would make it plan.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

WARM_UP = 10
PADDING = 0

# Layers, heads, width, context, rows and vocabulary.
GPTS = {"small": (4, 4, 128, 64, 32, 256), "gpt2": (12, 12, 768, 1024, 16, 50_304)}

Step = Callable[[Tensor, Tensor], None]


class Layer(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        thirds = self.project(x).chunk(3, -1)
        q, k, v = (third.unflatten(-1, (self.heads, -1)).transpose(1, 2) for third in thirds)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        stack = [Layer(heads, width) for _ in range(layers)]
        self.body = nn.Sequential(*stack, nn.LayerNorm(width))

    def forward(self, tokens: Tensor, following: Tensor) -> Tensor:
        hidden = self.body(functional.embedding(tokens, self.tokens) + self.positions)
        logits = functional.linear(hidden, self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


class Translator(nn.Module):
    VOCABULARY, WIDTH, POSITIONS = 32_000, 512, 256

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.VOCABULARY, self.WIDTH) for _ in range(2))
        self.positions = nn.Parameter(torch.randn(self.POSITIONS, self.WIDTH))
        self.body = nn.Transformer(self.WIDTH, 8, 3, 3, 4 * self.WIDTH, 0.1, batch_first=True)
        self.head = nn.Linear(self.WIDTH, self.VOCABULARY)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        embedded = [
            table(tokens) + self.positions[: tokens.size(1)]
            for table, tokens in zip(self.tables, (source, target[:, :-1]), strict=True)
        ]
        places = torch.arange(target.size(1) - 1, device=target.device)
        padding = source == PADDING
        hidden = self.body(
            *embedded,
            tgt_mask=places > places[:, None],
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        logits = self.head(hidden).flatten(0, 1)
        return functional.cross_entropy(logits, target[:, 1:].flatten(), ignore_index=PADDING)


def now(device: str) -> float:
    """The time once the device has finished its work."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def trainer(model: nn.Module, device: str, mode: str) -> Step:
    weights = list(model.to(device).parameters())
    optimizer = torch.optim.AdamW(weights, lr=3e-4, fused=True, capturable="graph" in mode)
    loss_of = torch.compile(model) if "compile" in mode else model

    def step(first: Tensor, second: Tensor) -> None:
        with torch.autocast(device, dtype=torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(first, second)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def capture(run: Callable[[], None]) -> Callable[[], None]:
    """The step as a CUDA graph. PyTorch asks for a warm-up on another stream."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def time_gpt(size: str, device: str, mode: str, steps: int) -> dict[str, float]:
    layers, heads, width, context, rows, vocabulary = GPTS[size]
    step = trainer(Gpt(layers, heads, width, context, vocabulary), device, mode)
    tokens, following = (torch.randint(vocabulary, (rows, context)).to(device) for _ in range(2))

    def plain() -> None:
        step(tokens, following)

    def seconds_each(count: int) -> float:
        start = now(device)
        for _ in range(count):
            run()
        return (now(device) - start) / count

    start = now(device)
    run = capture(plain) if "graph" in mode else plain
    run()
    first_step_s = now(device) - start
    seconds_each(WARM_UP - 1)
    timings = [seconds_each(max(1, (steps - WARM_UP) // 5)) for _ in range(5)]
    return {"first_step_s": first_step_s, "step_ms": 1e3 * statistics.median(timings)}


def time_translator(lengths: Path, device: str) -> dict[str, float]:
    torch.backends.cuda.enable_cudnn_sdp(False)
    sides = []
    for line in lengths.read_text().splitlines():
        rows = [torch.randint(1, Translator.VOCABULARY, (int(n),)) for n in line.split()]
        sides.append(nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING))
    batches = list(zip(sides[::2], sides[1::2], strict=True))
    step = trainer(Translator(), device, "eager")
    ends = []
    for part in (batches[:WARM_UP], batches[WARM_UP:]):
        for source, target in part:
            step(source.to(device), target.to(device))
        ends.append(now(device))
    return {"step_ms": 1e3 * (ends[1] - ends[0]) / (len(batches) - WARM_UP)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*GPTS, "translate"])
    parser.add_argument("mode", choices=["eager", "compile", "graph", "compile+graph"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lengths", type=Path, help="the translator's batches")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.model != "translate":
        results = time_gpt(arguments.model, arguments.device, arguments.mode, arguments.steps)
    elif arguments.lengths and arguments.mode == "eager":
        results = time_translator(arguments.lengths, arguments.device)
    else:
        parser.error("translate needs --lengths, and runs only eagerly")
    hardware = "cpu"
    if arguments.device == "cuda":
        hardware = torch.cuda.get_device_name()
        results["peak_allocated"] = torch.cuda.max_memory_allocated()
        results["peak_reserved"] = torch.cuda.max_memory_reserved()
    print(json.dumps({**results, "setting": f"PyTorch {torch.__version__} on {hardware}"}))


if __name__ == "__main__":
    main()
