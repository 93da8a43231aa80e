"""The twin of the `translate` example, on batches whose shapes hardly ever recur."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, training

PADDING = 0
POSITIONS = 256


class Translator(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(vocabulary, width) for _ in range(2))
        self.positions = nn.Parameter(torch.randn(POSITIONS, width))
        self.body = nn.Transformer(width, heads, layers, layers, 4 * width, 0.1, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        source, target = source.to(self.positions.device), target.to(self.positions.device)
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


def job(setup: Setup) -> Job:
    if setup.lengths is None or setup.compiled or setup.captured:
        raise ValueError("translate needs --lengths, and runs only eagerly")
    # cuDNN's attention would plan again for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    layers, heads, width, vocabulary, rate = setup.pick(
        (3, 8, 512, 32_000, 3e-4), (2, 4, 128, 3000, 2e-3)
    )
    sides = []
    with torch.device("cpu"):
        for line in setup.lengths.read_text().splitlines():
            rows = [torch.randint(1, vocabulary, (int(length),)) for length in line.split()]
            sides.append(nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING))
    model = Translator(layers, heads, width, vocabulary)
    step = training(setup, setup.adamw(model, rate), model, clip=1.0)
    return Job(model, step, list(zip(sides[::2], sides[1::2], strict=True)))
