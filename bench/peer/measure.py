"""Timing a job as bench/workloads/measure.rs times ours, with or without a CUDA graph."""

import gc
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from .job import Job, Setup

# The steps in which PyTorch tunes kernels and makes its state, before a capture.
SETTLING = 3

Builder = Callable[[Setup], Job]


@cache
def side_stream() -> torch.cuda.Stream:
    """A capture and its warm-up cannot use the default stream, so all work uses this one."""
    return torch.cuda.Stream()


def now(setup: Setup) -> float:
    """The time once the device has finished its work."""
    if setup.device == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


def release(setup: Setup) -> None:
    """Gives back the memory of a job that has ended."""
    gc.collect()
    if setup.device == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        # A workspace would keep alive the whole segment that it was cut from.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def make(build: Builder, setup: Setup) -> Job:
    if setup.device == "cuda":
        torch.cuda.set_stream(side_stream())
    torch.manual_seed(0)
    with torch.device(setup.device):
        return build(setup)


def rehearse(build: Builder, setup: Setup) -> dict[str, Any]:
    """Takes one step, which leaves its compiled code in this process for every later model."""
    start = perf_counter()
    job = make(build, setup)
    job.step(*job.batches[0])
    return {"compile_s": now(setup) - start}


def capture(job: Job) -> Callable[[int], Tensor | None]:
    rotates = len(job.batches) > 1
    inputs = [part.clone() if rotates else part for part in job.batches[0]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream()):
        loss = job.step(*inputs)

    def replay(number: int) -> Tensor | None:
        if rotates:
            for fixed, part in zip(inputs, job.batches[number % len(job.batches)], strict=True):
                fixed.copy_(part)
        graph.replay()
        return loss

    return replay


def read(loss: Tensor | None) -> float | None:
    return None if loss is None else loss.item()


def time(build: Builder, setup: Setup, warmup: int, steps: int) -> dict[str, Any]:
    """Each mode gets a new model, so that its losses and its memory are its own."""
    on_gpu = setup.device == "cuda"
    release(setup)
    left_over = torch.cuda.memory_reserved() if on_gpu else 0
    graphs_before = counters["stats"]["unique_graphs"]
    job = make(build, setup)

    def launch(number: int) -> Tensor | None:
        return job.step(*job.batches[number % len(job.batches)])

    start = now(setup)
    first_loss = read(launch(0))
    first_step_s = now(setup) - start
    settled = min(SETTLING, warmup)
    for number in range(1, settled):
        launch(number)
    now(setup)
    if on_gpu:
        # What cuDNN and the compiler have tried is not the step's memory.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step = capture(job) if setup.captured else launch
    for number in range(settled, warmup):
        step(number)

    start = now(setup)
    for number in range(warmup, warmup + steps):
        loss = step(number)
    queued, done = perf_counter(), now(setup)
    hardware = torch.cuda.get_device_name() if on_gpu else "the CPU"
    results = {
        "setting": f"PyTorch {torch.__version__} on {hardware}",
        "params": sum(weight.numel() for weight in job.model.parameters()),
        "first_step_s": first_step_s,
        "step_ms": 1e3 * (done - start) / steps,
        "host_ms": 1e3 * (queued - start) / steps,
        "first_loss": first_loss,
        "last_loss": read(loss),
        "graphs_compiled": counters["stats"]["unique_graphs"] - graphs_before,
    }
    if on_gpu:
        results["peak_allocated"] = torch.cuda.max_memory_allocated()
        results["peak_reserved"] = torch.cuda.max_memory_reserved()
        results["reserved_before"] = left_over
    return results
