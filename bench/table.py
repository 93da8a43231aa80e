"""From the runs of a workload to its row of the table."""

import math
import statistics
from typing import Any

from catalog import Workload
from child import Line

OURS = "stepscope"
MIB = 2**20
HEADINGS = [
    "Workload",
    "Precision",
    "Us, ms",
    "PyTorch, ms",
    "Its fastest mode",
    "Speed",
    "Reserved, MiB",
    "Memory",
    "First step, s",
    "Our loss",
    "Its loss",
]


def fault(workload: Workload, run: Line) -> str | None:
    """Why a run's figures cannot stand."""
    if "error" in run:
        return run["error"].splitlines()[0]
    loss = run.get("last_loss")
    if workload.trains and (loss is None or not math.isfinite(loss)):
        return "the loss is not finite"
    return None


def medians(runs: list[Line]) -> Line:
    keys = ["step_ms", "host_ms", "first_step_s", "peak_reserved", "first_loss", "last_loss"]
    columns = {key: [run[key] for run in runs if run.get(key) is not None] for key in keys}
    return {key: statistics.median(values) for key, values in columns.items() if values}


def summarise(workload: Workload, runs: list[Line]) -> Line:
    faults = [f"{run['mode']}: {why}" for run in runs if (why := fault(workload, run))]
    sound = [run for run in runs if not fault(workload, run)]
    modes = {
        mode: medians([run for run in sound if run["mode"] == mode])
        for mode in dict.fromkeys(run["mode"] for run in sound)
    }
    ours = modes.pop(OURS, {})
    fastest = min(modes, key=lambda mode: modes[mode]["step_ms"], default=None)
    theirs = modes[fastest] if fastest else {}
    counts = {run["mode"]: run.get("params") for run in sound}
    if not (comparable := len(set(counts.values())) <= 1):
        faults.append(f"the parameter counts differ: {counts}")

    def ratio(above: Line, below: Line, key: str) -> float | None:
        return above[key] / below[key] if comparable and key in above and key in below else None

    return {
        "workload": workload.name,
        "precision": workload.precision,
        "params": counts.get(OURS),
        "ours": ours,
        "pytorch": theirs,
        "fastest_mode": fastest,
        "pytorch_ms_by_mode": {mode: figures["step_ms"] for mode, figures in modes.items()},
        "speed": ratio(theirs, ours, "step_ms"),
        "memory": ratio(ours, theirs, "peak_reserved"),
        "faults": faults,
    }


def cells(row: Line) -> list[str]:
    def show(value: Any, form: str) -> str:
        return "" if value is None else form.format(value)

    def milliseconds(side: Line) -> str:
        return show(side.get("step_ms"), "{:.3f}" if side.get("step_ms", 0) < 10 else "{:,.1f}")

    def losses(side: Line) -> str:
        return " → ".join(f"{side[key]:.3f}" for key in ("first_loss", "last_loss") if key in side)

    sides = [row["ours"], row["pytorch"]]
    reserved = [f"{side['peak_reserved'] / MIB:,.0f}" for side in sides if "peak_reserved" in side]
    return [
        f"`{row['workload']}`",
        row["precision"],
        *map(milliseconds, sides),
        row["fastest_mode"] or "",
        show(row["speed"], "{:.2f}×"),
        " / ".join(reserved) if "peak_reserved" in row["ours"] else "",
        show(row["memory"], "{:.2f}×"),
        show(row["ours"].get("first_step_s"), "{:.1f}"),
        *map(losses, sides),
    ]


def markdown(rows: list[Line]) -> str:
    lines = [HEADINGS, ["---"] * len(HEADINGS), *map(cells, rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
