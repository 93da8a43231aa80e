"""Times each workload in stepscope and in each of PyTorch's modes, and prints one table.

Run it with a Python that has PyTorch. docs/performance.md gives the method.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

import table
from catalog import MODES, WORKLOADS, Workload
from child import POLL_S, Child, Line

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
EXAMPLES = {"translate": "translate", "host": "host_time"}
CORES = os.cpu_count() or 1


@dataclass
class Turn:
    """One process: ours, or PyTorch's in one mode and then that mode captured."""

    workload: Workload
    modes: list[str]
    child: Child | None = None

    @property
    def is_ours(self) -> bool:
        return self.modes == [table.OURS]

    @property
    def compiles(self) -> bool:
        return self.modes[0].startswith("compiled")


def write_lengths(path: Path, batches: int, rows: int) -> None:
    """Batches of sentence pairs, whose lengths are log-normal with a median of 18."""
    generator = random.Random(0)

    def line() -> str:
        lengths = (int(generator.lognormvariate(2.9, 0.55)) for _ in range(rows))
        return " ".join(str(min(255, max(3, length))) for length in lengths) + "\n"

    path.write_text("".join(line() for _ in range(2 * batches)))


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, cleanup: ExitStack, output: TextIO) -> None:
        self.arguments, self.cleanup, self.output = arguments, cleanup, output
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(cleanup.enter_context(scratch))
        self.began = time.monotonic()
        self.end = self.began + arguments.budget
        self.runs: list[Line] = []
        self.lengths = (arguments.lengths or self.folder / "lengths.txt").resolve()
        if arguments.lengths is None:
            write_lengths(self.lengths, *((12, 2) if arguments.tiny else (300, 128)))

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:4.0f} s] {text}", file=sys.stderr, flush=True)

    def write(self, kind: str, line: Line) -> None:
        print(json.dumps({"kind": kind, **line}), file=self.output, flush=True)

    def device(self, workload: Workload) -> str:
        return "cpu" if self.arguments.tiny or workload.on_cpu else "cuda"

    def turns(self, workloads: list[Workload]) -> list[Turn]:
        """The eager runs come last. They seldom win, so a spent budget costs the least there."""

        def peer(workload: Workload, kind: str) -> Turn:
            modes = [mode for mode in workload.modes if mode in self.arguments.modes]
            can_capture = self.device(workload) == "cuda"
            wanted = [kind, f"{kind}+graph"] if can_capture else [kind]
            return Turn(workload, [mode for mode in wanted if mode in modes])

        turns = []
        for workload in workloads:
            turns += [Turn(workload, [table.OURS]), peer(workload, "compiled")]
        turns += [peer(workload, "eager") for workload in workloads]
        return [turn for turn in turns if turn.modes]

    def flags(self, workload: Workload) -> list[str]:
        """What both sides are told."""
        if workload.name == "translate":
            batches = len(self.lengths.read_text().splitlines()) // 2
            workload = replace(workload, steps=batches - workload.warmup)
        elif self.arguments.tiny:
            workload = replace(workload, warmup=2, steps=4)
        counts = [f"--warmup={workload.warmup}", f"--steps={workload.steps}"]
        tiny = ["--tiny"] if self.arguments.tiny else []
        name = workload.without_cudnn or workload.name
        return [name, f"--device={self.device(workload)}", *counts, *tiny]

    def start(self, command: list[str], environment: dict[str, str]) -> Child:
        child = Child(command, environment, self.folder)
        self.cleanup.callback(child.stop)
        return child

    def start_ours(self, workload: Workload) -> Child:
        flags = [*self.flags(workload), "--json"]
        if workload.name == "translate":
            size = "small" if self.arguments.tiny else "base"
            device = self.device(workload)
            flags = [f"--size={size}", f"--device={device}", f"--lengths={self.lengths}", "--json"]
        elif workload.name == "host":
            flags = []
        # Neither our cache of kernels nor the driver's has anything in it.
        empty = tempfile.mkdtemp(dir=self.folder)
        environment = {"STEPSCOPE_CACHE_DIR": empty, "CUDA_CACHE_PATH": empty}
        if workload.without_cudnn:
            environment["STEPSCOPE_NO_CUDNN"] = "1"
        return self.start([str(binary(self.arguments.binaries, workload)), *flags], environment)

    def start_peer(self, turn: Turn, threads: int) -> Child:
        flags = [*self.flags(turn.workload), f"--lengths={self.lengths}", "--wait"]
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
        }
        return self.start(
            [sys.executable, "-m", "peer", *flags, "--modes", *turn.modes], environment
        )

    def prepare(self, turns: list[Turn]) -> None:
        """PyTorch's processes start and compile side by side. Then each sleeps until its turn."""
        waiting = sorted((turn for turn in turns if not turn.is_ours), key=lambda t: not t.compiles)
        compilers = sum(turn.compiles for turn in waiting)
        threads = min(CORES, max(2, 2 * CORES // max(1, compilers)))
        busy: list[Turn] = []

        def fits(turn: Turn) -> bool:
            gib = sum(other.workload.compile_gib for other in [*busy, turn] if other.compiles)
            return not busy or (len(busy) < CORES and gib <= self.arguments.compile_memory)

        while (waiting or busy) and time.monotonic() < self.end:
            if turn := next(filter(fits, waiting), None):
                turn.child = self.start_peer(turn, threads)
                waiting.remove(turn)
                busy.append(turn)
            time.sleep(POLL_S)
            busy = [turn for turn in busy if not self.is_prepared(turn)]

    def is_prepared(self, turn: Turn) -> bool:
        child = turn.child
        assert child is not None
        if time.monotonic() > child.started + self.arguments.compile_timeout:
            child.stop()
        lines = child.new_lines()
        if lines and turn.compiles:
            self.say(f"{turn.workload.name} compiled: {json.dumps(lines[0])}")
        return bool(lines) or not child.running()

    def take(self, turn: Turn) -> None:
        missing, child = list(turn.modes), turn.child
        why = "the budget was spent"
        if time.monotonic() < self.end:
            child = child or self.start_ours(turn.workload)
            deadline = min(self.end, time.monotonic() + self.arguments.timeout)
            for line in child.results(deadline):
                if "cached_us" in line:
                    line["step_ms"] = line["cached_us"] / 1e3
                if "train_loss" in line:
                    line |= {"last_loss": line["train_loss"], "params": child.announced_params()}
                self.record(turn.workload, {"mode": missing.pop(0), **line})
            code = child.process.returncode
            why = "it ran out of time or was killed" if code == -9 else f"it ended with code {code}"
            if code != 0:
                self.say(f"{turn.workload.name}: {why}\n{child.complaints()}")
        for mode in missing:
            self.record(turn.workload, {"mode": mode, "error": why})

    def record(self, workload: Workload, run: Line) -> None:
        self.runs.append({"workload": workload.name, **run})
        self.write("run", self.runs[-1])
        outcome = table.fault(workload, run) or f"{run['step_ms']:.3f} ms"
        self.say(f"{workload.name}, {run['mode']}: {outcome}")

    def report(self, workloads: list[Workload]) -> bool:
        """Prints the table, and says whether every run gave a figure."""
        rows = [
            table.summarise(
                workload, [run for run in self.runs if run["workload"] == workload.name]
            )
            for workload in workloads
        ]
        for row in rows:
            self.write("row", row)
            for fault in row["faults"]:
                print(f"Not counted: `{row['workload']}`, {fault}")
        print(*sorted({run["setting"] for run in self.runs if "setting" in run}), sep="\n")
        print(f"\n{table.markdown(rows)}", flush=True)
        return not any(row["faults"] for row in rows)


def binary(folder: Path, workload: Workload) -> Path:
    return folder.resolve() / EXAMPLES.get(workload.name, "workloads")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} [all]")
    add("--rounds", type=int, default=1, help="each figure is the median over them [1]")
    add("--modes", default=",".join(MODES), help="PyTorch's, with commas [%(default)s]")
    add("--only-ours", action="store_true", help="leave PyTorch out")
    add("--tiny", action="store_true", help="try the code at tiny sizes, on the CPU")
    add("--binaries", type=Path, help="a folder of the examples, already built")
    add("--output", type=Path, default=TARGET / "bench.jsonl", help="[target/bench.jsonl]")
    add("--lengths", type=Path, help="a line of source and of target lengths for each batch")
    add("--timeout", type=float, default=120, help="seconds for one process's timing [120]")
    add("--compile-timeout", type=float, default=600, help="seconds for its compiling [600]")
    add("--compile-memory", type=int, default=60, help="GiB that compilers may share [60]")
    add("--budget", type=float, default=math.inf, help="seconds after which the table is printed")
    arguments = parser.parse_args()
    arguments.workloads = list(dict.fromkeys(arguments.workloads or WORKLOADS))
    arguments.modes = [] if arguments.only_ours else arguments.modes.split(",")
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if unknown := set(arguments.modes) - set(MODES):
        parser.error(f"unknown modes: {', '.join(sorted(unknown))}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.binaries is not None:
        for name in arguments.workloads:
            if not os.access(path := binary(arguments.binaries, WORKLOADS[name]), os.X_OK):
                parser.error(f"{name} needs the program {path}")
    return arguments


def main() -> int:
    arguments = parse()
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    if arguments.binaries is None:
        arguments.binaries = TARGET / "release/examples"
        flags = {f"--example={binary(arguments.binaries, each).name}" for each in workloads}
        subprocess.run(["cargo", "build", "--release", *flags], cwd=ROOT, check=True)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with arguments.output.open("w") as output, ExitStack() as cleanup:
        benchmark = Benchmark(arguments, cleanup, output)
        for _ in range(arguments.rounds):
            turns = benchmark.turns(workloads)
            benchmark.prepare(turns)
            for turn in turns:
                benchmark.take(turn)
        return 0 if benchmark.report(workloads) else 1


if __name__ == "__main__":
    sys.exit(main())
