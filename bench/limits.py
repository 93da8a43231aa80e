"""Times one workload under memory limits, beside PyTorch's `activation_memory_budget`.

Run it with a Python that has PyTorch. It writes each figure as a line of JSON, and plots them all.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import plot
from catalog import WORKLOADS
from child import POLL_S, Child, Line
from compare import EXAMPLES, ROOT, TARGET, binary


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    plain = [name for name, it in WORKLOADS.items() if not (name in EXAMPLES or it.without_cudnn)]
    add("workload", nargs="?", choices=plain, default="gpt2", help="[gpt2]")
    add("--limits", nargs="+", type=int, default=[4759, 3400, 2200], help="ours, MiB")
    add("--budgets", nargs="+", type=float, default=[1, 0.6, 0.3, 0.1], help="PyTorch's")
    add("--binaries", type=Path, help="a folder of the examples, already built")
    add("--output", type=Path, default=TARGET / "limits.jsonl", help="[target/limits.jsonl]")
    add("--plot", type=Path, default=TARGET / "limits.svg", help="[target/limits.svg]")
    add("--timeout", type=float, default=600, help="seconds for compiling, and each timing [600]")
    return parser.parse_args()


def measure(arguments: argparse.Namespace, cleanup: ExitStack) -> list[Line]:
    workload = WORKLOADS[arguments.workload]
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    output = cleanup.enter_context(arguments.output.open("w"))
    flags = [workload.name, f"--warmup={workload.warmup}", f"--steps={workload.steps}"]
    runs: list[Line] = []

    def start(*command: str) -> Child:
        child = Child(list(command), {"TORCHINDUCTOR_COMPILE_THREADS": "4"}, folder)
        cleanup.callback(child.stop)
        return child

    def take(child: Child, setting: Line) -> None:
        lines = [
            line
            for line in child.results(time.monotonic() + arguments.timeout)
            if "step_ms" in line
        ]
        if not lines:
            print(f"{setting} gave no figure:\n{child.complaints()}", file=sys.stderr)
            return
        runs.append({**setting, **lines[0]})
        print(json.dumps(runs[-1]), file=output, flush=True)

    # They compile side by side, and then each sleeps until its turn.
    peer = [sys.executable, "-m", "peer", *flags, "--modes", "compiled+graph", "--wait"]
    peers = {budget: start(*peer, f"--memory-budget={budget}") for budget in arguments.budgets}
    deadline = time.monotonic() + arguments.timeout
    for child in peers.values():
        while child.running() and not child.new_lines() and time.monotonic() < deadline:
            time.sleep(POLL_S)

    ours = [str(binary(arguments.binaries, workload)), *flags, "--device=cuda", "--json"]
    take(start(*ours), {"limit_mib": None})
    for limit in arguments.limits:
        take(start(*ours, f"--memory-limit={limit}"), {"limit_mib": limit})
    for budget, child in peers.items():
        take(child, {"budget": budget})
    return runs


def main() -> int:
    arguments = parse()
    if arguments.binaries is None:
        arguments.binaries = TARGET / "release/examples"
        subprocess.run(["cargo", "build", "--release", "--example=workloads"], cwd=ROOT, check=True)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        runs = measure(arguments, cleanup)
    if runs:
        arguments.plot.write_text(plot.time_against_memory(arguments.workload, runs))
    return int(len(runs) < 1 + len(arguments.limits) + len(arguments.budgets))


if __name__ == "__main__":
    sys.exit(main())
