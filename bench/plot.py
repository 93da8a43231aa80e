"""The plot of step time against memory, as SVG."""

import io

from child import Line


def time_against_memory(workload: str, runs: list[Line]) -> str:
    # Only plotting needs it, and the figures are saved by now.
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for key, label, colour in [
        ("limit_mib", "stepscope, under set_memory_limit", "#0b6fa4"),
        ("budget", "torch.compile, under activation_memory_budget", "#d1495b"),
    ]:
        own = sorted((run for run in runs if key in run), key=lambda run: run["peak_reserved"])
        points = [(run["peak_reserved"] / 2**30, run["step_ms"]) for run in own]
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", color=colour, label=label)
        for number, (run, point) in enumerate(zip(own, points, strict=True)):
            if key == "budget":
                offset = (-6, -14 if number % 2 else 6)
                axes.annotate(
                    f"{run[key]:g}", point, offset, textcoords="offset points", color=colour
                )
    axes.set(title=workload, xlabel="Peak reserved memory (GiB)", ylabel="Step time (ms)")
    axes.set_xlim(left=0)
    axes.set_ylim(0, 1.15 * max(run["step_ms"] for run in runs))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": workload}):
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
