"""Times one workload in PyTorch, and prints a line of JSON for each mode as soon as it is known.

Run it in bench/, as `python -m peer WORKLOAD`.
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An optimizer would import it later, when other runs are waiting.
import torch._functorch.config

from . import (
    bert,
    decode,
    depthwise,
    gpt,
    llama,
    lstm,
    measure,
    mobilenet,
    pinn,
    resnet,
    sampling,
    translate,
    unet,
    vit,
)
from .job import Job, Setup

BUILDERS: dict[str, Callable[[Setup], Job]] = {
    "resnet50": partial(resnet.job, resnet.RESNET_50),
    "resnet50-tf32": partial(resnet.job, resnet.RESNET_50_TF32),
    "resnet50-f32": partial(resnet.job, resnet.RESNET_50_F32),
    "resnet50-ragged": partial(resnet.job, resnet.RESNET_50_RAGGED),
    "mobilenet": mobilenet.job,
    "unet": unet.job,
    "vit": vit.job,
    "lstm": lstm.job,
    "pinn": pinn.job,
    "llama360m": partial(llama.job, llama.LLAMA_360M),
    "llama1b": partial(llama.job, llama.LLAMA_1B),
    "llama-packed": partial(llama.job, llama.LLAMA_PACKED),
    "llama1b-lora": partial(llama.job, llama.LLAMA_1B_LORA),
    "llama-long": partial(llama.job, llama.LLAMA_LONG),
    "bert": bert.job,
    "moe": partial(llama.job, llama.MOE),
    "decode": decode.job,
    "top-k": partial(sampling.job, sampling.top_k),
    "top-p": partial(sampling.job, sampling.top_p),
    "gpt2": partial(gpt.job, gpt.GPT2, torch.bfloat16),
    "small": partial(gpt.job, gpt.SMALL, torch.bfloat16),
    "translate": translate.job,
    "cpu": partial(gpt.job, gpt.SMALL, torch.float32),
    "resnet18": partial(resnet.job, resnet.RESNET_18),
    "depthwise3": partial(depthwise.job, 144, 3),
    "depthwise7": partial(depthwise.job, 96, 7),
}
MODES = ["eager", "eager+graph", "compiled", "compiled+graph"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m peer", description=__doc__)
    parser.add_argument("workload", choices=BUILDERS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["eager"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the model and the batch")
    parser.add_argument("--layers", type=int, help="of the model, or of each of its stages")
    parser.add_argument("--warmup", type=int, default=6)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lengths", type=Path, help="the translator's batches")
    parser.add_argument("--memory-budget", type=float, help="`activation_memory_budget`, 0 to 1")
    parser.add_argument(
        "--wait", action="store_true", help="compile, say so, and wait for a line before timing"
    )
    arguments = parser.parse_args()
    if min(arguments.warmup, arguments.steps) < 1:
        parser.error("--warmup and --steps must be at least 1")
    if arguments.device == "cpu" and any("graph" in mode for mode in arguments.modes):
        parser.error("a graph needs --device cuda")
    return arguments


def attempt(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A failure is a result too, so that it costs no other mode its figure."""
    try:
        return work()
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"[:600]}


def main() -> int:
    arguments = parse()
    build = BUILDERS[arguments.workload]
    setup = Setup(arguments.device, arguments.tiny, arguments.layers, arguments.lengths)
    torch.backends.cudnn.benchmark = True
    if arguments.memory_budget is not None:
        torch._functorch.config.activation_memory_budget = arguments.memory_budget
    if arguments.wait:
        prepared = {}
        if any("compiled" in mode for mode in arguments.modes):
            rehearsal = replace(setup, compiled=True, rehearsing=True)
            prepared = attempt(partial(measure.rehearse, build, rehearsal))
            measure.release(setup)
        print(json.dumps({"ready": True, **prepared}), flush=True)
        if not sys.stdin.readline():
            return 1
    failed = False
    for mode in arguments.modes:
        chosen = replace(setup, compiled="compiled" in mode, captured="graph" in mode)
        results = attempt(partial(measure.time, build, chosen, arguments.warmup, arguments.steps))
        print(json.dumps({"mode": mode, **results}), flush=True)
        failed |= "error" in results
    return int(failed)


if __name__ == "__main__":
    # An orderly exit takes seconds, while the next run waits for the GPU.
    os._exit(main())
