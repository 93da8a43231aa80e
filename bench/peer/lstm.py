"""A word-level language model in TF32. The LSTM is cuDNN's, and what surrounds it is compiled."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Setup, training

DROPOUT = 0.5


def embed(embedding: nn.Embedding, words: Tensor) -> Tensor:
    return functional.dropout(embedding(words), DROPOUT)


def score(head: nn.Linear, output: Tensor, following: Tensor) -> Tensor:
    logits = head(functional.dropout(output, DROPOUT))
    return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


def job(setup: Setup) -> Job:
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True
    length, rows, width, vocabulary = setup.pick((35, 64, 650, 10_000), (8, 4, 32, 500))
    embedding, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
    lstm = nn.LSTM(width, width, setup.depth(2), dropout=DROPOUT)
    lstm.flatten_parameters()
    model = nn.ModuleList([embedding, lstm, head])
    state = torch.zeros(2, lstm.num_layers, rows, width)
    before, after = setup.compile(embed), setup.compile(score)

    def loss_of(words: Tensor, following: Tensor) -> Tensor:
        # A graph needs the state at one address, and the backward pass needs its old value.
        output, carried = lstm(before(embedding, words), state.clone().unbind())
        torch.stack([part.detach() for part in carried], out=state)
        return after(head, output, following)

    optimizer = torch.optim.SGD(model.parameters(), 20.0, fused=True)
    step = training(setup, optimizer, loss_of, bf16=False, clip=0.25)
    return Job(model, step, [[torch.randint(vocabulary, (length, rows)) for _ in range(2)]])
