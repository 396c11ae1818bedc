"""The report's chapter on how one program scales with the number of ranks."""

import numpy as np

from solvemeter.analysis.report.drawing import new_figure, outside_legend
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.traces.scaling import Series

_INDENT = "\N{EM SPACE}"
# Each metric is the product of those indented under it.
_HIERARCHY = {
    "global_efficiency": "Global efficiency",
    "parallel_efficiency": f"{_INDENT}Parallel efficiency",
    "load_balance": f"{2 * _INDENT}Load balance",
    "communication_efficiency": f"{2 * _INDENT}Communication efficiency",
    "computation_scalability": f"{_INDENT}Computation scalability",
    "instruction_scalability": f"{2 * _INDENT}Instruction scalability",
    "ipc_scalability": f"{2 * _INDENT}IPC scalability",
    "frequency_scalability": f"{2 * _INDENT}Frequency scalability",
}
_PLOTTED_METRICS = 5


def scaling_chapter(series: Series) -> Chapter:
    """Build the chapter with the table and plot of a program's POP efficiencies by rank count."""
    metrics, layouts = series.metrics(), list(series.runs_by_layout)
    counts = [layout.ranks for layout in layouts]
    percentages = {
        title: 100 * metrics[name] for name, title in _HIERARCHY.items() if name in metrics
    }
    rows = [[f"{title} (%)", *values.tolist()] for title, values in percentages.items()]
    others = {"seconds": "Time (s)", "speedup": "Speed-up"}
    rows += [[title, *metrics[name].tolist()] for name, title in others.items() if name in metrics]
    if layouts[0].grid:
        rows.append(["Grid", *(layout.grid for layout in layouts)])
    rows.append(["Nodes", *(layout.nodes for layout in layouts)])
    rows.append(["Runs", *map(len, series.runs_by_layout.values())])

    figure, (axes,) = new_figure()
    for title, values in list(percentages.items())[:_PLOTTED_METRICS]:
        axes.plot(counts, values, marker="o", label=title.strip())
    axes.set_xscale("log")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    axes.set(
        xlabel="Ranks", ylabel="Efficiency or scalability (%)", ylim=(0, 1.05 * axes.get_ylim()[1])
    )
    outside_legend(figure, *axes.get_legend_handles_labels())

    text = "Each metric is the product of those indented under it."
    notes = []
    if not series.same_problem:
        notes.append("the runs had different arguments, so their computation is not compared")
    else:
        text += f" Scalabilities are relative to the same problem on {_ranks(counts[0])}."
        if np.isnan(metrics["ipc_scalability"]).any():
            text += " The metrics marked n/a need counts of instructions and cycles."
    if any(runs[1:] for runs in series.runs_by_layout.values()):
        text += " Repeated runs give medians, whose products need not match exactly."
    headings, finding = ["", *map(_ranks, counts)], _finding(percentages, counts[-1])
    block = Block("POP scaling table", text, headings, rows, figure, finding=finding)
    return Chapter(f"Scaling of {series.title}", notes, [block])


def _finding(percentages: dict[str, np.ndarray], ranks: int) -> str:
    """Describe the overall efficiency on the most ranks, and name its weakest factor.

    `percentages` has each metric's values by rank count, and `ranks` is the last count. Return ""
    if no factor is known.
    """
    last = {title.strip().lower(): v[-1] for title, v in percentages.items() if np.isfinite(v[-1])}
    causes = ("load balance", "communication efficiency", "computation scalability")
    if not (weakest := min((c for c in causes if c in last), key=last.__getitem__, default="")):
        return ""
    whole = next(iter(last))
    return (
        f"On {_ranks(ranks)}, {whole} is {last[whole]:.0f}%. "
        f"Its weakest factor is {weakest}, at {last[weakest]:.0f}%."
    )


def _ranks(count: int) -> str:
    return f"{count} {'rank' if count == 1 else 'ranks'}"
