"""Runs each workload in stepscope and in PyTorch by turns, and prints the ratios.

Run it with a Python that has PyTorch. Each figure is the median over the rounds.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ["transformer", "translate", "host_time"]
GPU_WORKLOADS = ["gpt2", "small", "small-compiled", "translate", "host"]
MIB = 2**20


@dataclass
class Side:
    """One command, and what each of its runs printed."""

    name: str
    command: list[str]
    runs: list[dict[str, Any]] = field(default_factory=list)

    def run(self, environment: dict[str, str]) -> None:
        done = subprocess.run(
            self.command, env=environment, capture_output=True, errors="replace", check=False
        )
        if done.returncode == 0:
            self.runs.append(json.loads(done.stdout.splitlines()[-1]))
            print(f"{self.name}: {self.runs[-1]}", file=sys.stderr, flush=True)
        else:
            print(f"{self.name} failed: {done.stderr[-2000:]}", file=sys.stderr, flush=True)

    def median(self, key: str) -> float | None:
        values = [run[key] for run in self.runs if key in run]
        return statistics.median(values) if values else None


def write_lengths(path: Path) -> None:
    """300 batches of 128 sentence pairs, whose lengths are log-normal with a median of 18."""
    generator = random.Random(0)

    def length() -> str:
        return str(min(255, max(3, int(generator.lognormvariate(2.9, 0.55)))))

    path.write_text("".join(" ".join(length() for _ in range(128)) + "\n" for _ in range(600)))


def sides(workload: str, binaries: Path, lengths: Path) -> list[Side]:
    """Ours is first."""

    def ours(example: str, *flags: str, name: str = "stepscope") -> Side:
        return Side(name, [str(binaries / example), *flags, "--json"])

    def peer(model: str, mode: str, *flags: str) -> Side:
        return Side(
            f"PyTorch {mode}", [sys.executable, str(ROOT / "bench/peer.py"), model, mode, *flags]
        )

    cuda = ["--device", "cuda"]
    if workload == "gpt2":
        steps = [*cuda, "--steps", "60"]
        reading = [
            ours(
                "transformer", "--size", "gpt2", *steps, "--read-loss", when, name=f"item() {when}"
            )
            for when in ("before", "after")
        ]
        return [
            ours("transformer", "--size", "gpt2", *steps),
            peer("gpt2", "compile", *steps),
            *reading,
        ]
    if workload in ("small", "small-compiled"):
        steps, mode = (
            [*cuda, "--steps", "2000"],
            "graph" if workload == "small" else "compile+graph",
        )
        return [ours("transformer", *steps), peer("small", mode, *steps)]
    if workload == "translate":
        batches = [*cuda, "--lengths", str(lengths)]
        return [ours("translate", "--size", "base", *batches), peer("translate", "eager", *batches)]
    if workload == "cpu":
        steps = ["--device", "cpu", "--steps", "60"]
        return [ours("transformer", *steps), peer("small", "eager", *steps)]
    return [Side("stepscope", [str(binaries / "host_time")])]


def report(workload: str, measured: list[Side]) -> None:
    print(f"\n{workload}")
    for setting in {run["setting"] for side in measured for run in side.runs if "setting" in run}:
        print(f"  {setting}")
    figures = [
        ("step_ms", "step, ms", 1),
        ("peak_allocated", "peak allocated, MiB", MIB),
        ("peak_reserved", "peak reserved, MiB", MIB),
        ("cached_us", "cached step, µs", 1),
        ("new_shape_us", "new shape, µs", 1),
    ]
    for key, title, unit in figures:
        own = measured[0].median(key)
        for side in measured:
            value = side.median(key)
            if value is not None:
                ratio = f"{value / own:6.3f} x stepscope" if own and side is not measured[0] else ""
                print(f"  {title:21}{side.name:23}{value / unit:10.3f}  {ratio}")
    for side in measured:
        firsts = [f"{run['first_step_s']:.2f}" for run in side.runs if "first_step_s" in run]
        if firsts:
            print(f"  {'first step, s':21}{side.name:23}{', '.join(firsts)} (by round)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(GPU_WORKLOADS)} and cpu [all]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--lengths", type=Path, help="a line of source and of target lengths a batch"
    )
    parser.add_argument("--binaries", type=Path, help="a folder of the examples, already built")
    arguments = parser.parse_args()
    workloads = arguments.workloads or [*GPU_WORKLOADS, "cpu"]
    if unknown := set(workloads) - {*GPU_WORKLOADS, "cpu"}:
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    binaries = arguments.binaries
    if binaries is None:
        flags = [f"--example={name}" for name in EXAMPLES]
        subprocess.run(["cargo", "build", "--release", *flags], cwd=ROOT, check=True)
        binaries = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/examples"
    complete = True
    for workload in workloads:
        with tempfile.TemporaryDirectory() as folder:
            # Both sides start each workload with nothing compiled.
            caches = {name: folder for name in ("STEPSCOPE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
            lengths = arguments.lengths or Path(folder, "lengths.txt")
            if arguments.lengths is None:
                write_lengths(lengths)
            measured = sides(workload, binaries.resolve(), lengths)
            for _ in range(arguments.rounds):
                for side in measured:
                    side.run({**os.environ, **caches})
            report(workload, measured)
            complete &= all(len(side.runs) == arguments.rounds for side in measured)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
