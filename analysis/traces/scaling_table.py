"""POP's scaling table of a study: its rows, its remarks, and the same as a JSON document."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from solvemeter.analysis.traces.cores import ALWAYS_ON_CPU
from solvemeter.analysis.traces.scaling import STRONG, WEAK, WEAK_PER_RANK, Series

#: The mark on the heading of a column whose runs shared cores.
SHARED_MARK = "*"
#: What each kind of scaling assumes.
ASSUMPTIONS = {
    STRONG: "the same problem in every run",
    WEAK: "the same work for each core",
    WEAK_PER_RANK: "the same work for each rank",
}
# Each metric has its depth in POP's tree, and is the product of those one level below it.
_OF_RANKS = {
    "load_balance": (1, "Load balance"),
    "communication_efficiency": (1, "Communication efficiency"),
    "serialisation_efficiency": (2, "Serialisation efficiency"),
    "transfer_efficiency": (2, "Transfer efficiency"),
    "file_io_efficiency": (1, "File I/O efficiency"),
}
_OF_THREADS = {
    "openmp_parallel_efficiency": (1, "OpenMP parallel efficiency"),
    "openmp_serial_efficiency": (2, "Serial region efficiency"),
    "openmp_load_balance": (2, "OpenMP load balance"),
    "openmp_scheduling_efficiency": (2, "Scheduling efficiency"),
}
_EFFICIENCIES = {"parallel_efficiency": (0, "Parallel efficiency"), **_OF_RANKS}
_HYBRID_EFFICIENCIES = {
    "parallel_efficiency": (0, "Parallel efficiency"),
    "mpi_parallel_efficiency": (1, "MPI parallel efficiency"),
    **{name: (depth + 1, title) for name, (depth, title) in _OF_RANKS.items()},
    **_OF_THREADS,
}
_SCALABILITIES = {
    "computation_scalability": (1, "Computation scalability"),
    "instruction_scalability": (2, "Instruction scalability"),
    "ipc_scalability": (2, "IPC scalability"),
    "frequency_scalability": (2, "Frequency scalability"),
    "on_cpu_scalability": (1, "On-CPU scalability"),
}
_COMPARISONS = ("speedup", "global_efficiency", *_SCALABILITIES)
# These rows are left out if no run has a value for them.
_OPTIONAL = ("instruction_scalability", "ipc_scalability", "frequency_scalability")


@dataclass(frozen=True)
class Row:
    """A row of a scaling table, with a value for each column. An unknown value is NaN.

    `name` is its JSON key, and `depth` its indentation. `kind` is the kind of scaling that the
    values assume, if that is not known. A row without values is the heading of those below it.
    """

    name: str
    title: str
    values: list[Any]
    depth: int = 0
    kind: str | None = None

    @property
    def is_fraction(self) -> bool:
        return self.name != "speedup" and self.name in (*_HYBRID_EFFICIENCIES, *_COMPARISONS)


def has_threads(series: Series) -> bool:
    """Return whether a table must name its runs' threads: there are several, or they differ."""
    return {each.identity.threads for each in series.columns} not in ({1}, {None})


def headings(series: Series) -> list[str]:
    """Return the table's headings, such as "4 ranks", or "4 x 2*" after "Ranks x threads"."""
    with_threads = has_threads(series)
    labels = (
        (f"{own.ranks} x {own.threads or '?'}" if with_threads else own.resources(False))
        + SHARED_MARK * each.shares_cores
        + " (estimate)" * each.is_estimate
        + " (interrupted)" * each.is_partial
        for each, own in ((column, column.identity) for column in series.columns)
    )
    return ["Ranks x threads" if with_threads else "", *labels]


def rows(series: Series) -> list[Row]:
    """Return the rows of a study's table.

    If the kind of scaling is known, they form POP's whole tree. Otherwise the runs' own
    efficiencies come first, and then a labelled section for each kind that may apply.
    """
    is_hybrid = any((each.identity.threads or 1) > 1 for each in series.columns)
    tree = _HYBRID_EFFICIENCIES if is_hybrid else _EFFICIENCIES
    is_whole = bool(series.kind and series.kinds)
    own = [
        Row(name, title, series.medians(name).tolist(), depth + is_whole)
        for name, (depth, title) in tree.items()
    ]
    time = Row("seconds", "Time (s)", series.medians("seconds").tolist())
    if is_whole:
        speedup, overall, *factors = _comparisons(series, series.kinds[0])
        return [overall, *own, *factors, time, speedup, *_facts(series)]
    table = [*own, time, *_facts(series)]
    for kind in series.kinds:
        speedup, *others = _comparisons(series, kind)
        table += [Row("", f"If the scaling is {kind}", []), *others, speedup]
    return table


def finding(series: Series) -> str:
    """Describe the efficiency on the most cores and name its weakest factor, or return ""."""
    last = max(range(len(series.columns)), key=lambda n: (not series.columns[n].is_partial, n))
    known = [row for row in rows(series) if row.is_fraction and np.isfinite(row.values[last])]
    where = f"On {series.columns[last].identity.resources(has_threads(series))}"
    where += ", by an estimate" * series.columns[last].is_estimate
    if series.columns[last].shares_cores:
        amounts = (
            f"{row.values[last]:.0%}" + (f" if the scaling is {row.kind}" if row.kind else "")
            for row in known
            if row.name == "computation_scalability"
        )
        text = ", and ".join(amounts)
        return text and f"{where}, which shared cores, computation scalability is {text}."
    if not (certain := [row for row in known if not row.kind]):
        return ""
    whole, following = certain[0], [*(row.depth for row in certain[1:]), 0]
    sentence = f"{where}, {_in_prose(whole)} is {whole.values[last]:.0%}."
    if series.on_cpu[last] < ALWAYS_ON_CPU:
        lost = f"{1 - series.on_cpu[last]:.0%} of their time outside MPI"
        return f"{sentence} The ranks were descheduled or blocked for {lost}."
    leaves = [row for row, depth in zip(certain, following, strict=True) if depth <= row.depth]
    if (weakest := min(leaves, key=lambda row: row.values[last])) is whole:
        return sentence
    return f"{sentence} Its weakest factor is {_in_prose(weakest)}, at {weakest.values[last]:.0%}."


def caption(series: Series) -> str:
    """Say how to read the table, and what its comparisons assume."""
    text = "Each metric is the product of those indented under it."
    if series.kinds and not series.kind:
        text = text.replace("it.", "it, and global efficiency also includes parallel efficiency.")
    if series.kinds:
        reference = series.columns[0].identity.resources(has_threads(series))
        text += f" Scalabilities and the speed-up are relative to {reference}."
    if series.is_of_solves and series.kind == WEAK and series.kinds:
        text += " This is weak scaling, in which each solve's work is its nominal operations."
    elif series.kind and series.kinds:
        text += f" This is {series.kind} scaling: {ASSUMPTIONS[series.kind]}."
    if any(each.figures[1:] for each in series.columns):
        text += " Repeated runs give medians, whose products need not match exactly."
    return text


def notes(series: Series) -> Iterator[str]:
    """Yield what limits a study's figures, and how the user can get those that are missing."""
    columns, choice = series.columns, "choose with --scaling strong or --scaling weak"
    if series.selection:
        yield f"the figures cover only {series.selection}"
    if series.has_window:
        yield (
            "a window of time holds a different part of each run's work, so the runs are not "
            "compared; select a phase for that"
        )
    elif not series.kinds:
        yield f"the runs had different arguments, so they are not compared unless you {choice}"
    elif not series.kind:
        meanings = (f"{kind} means {ASSUMPTIONS[kind]}" for kind in series.kinds)
        yield f"a trace does not tell its kind of scaling ({', '.join(meanings)}); {choice}"
    elif series.chosen not in (None, series.kind) and series.kind == STRONG:
        yield "these solves have one size, so their scaling is strong whatever --scaling says"
    if any(each.shares_cores for each in columns):
        yield (
            f"the runs marked {SHARED_MARK} had more ranks or threads than cores; their time, "
            "speed-up and efficiencies include waiting for a core, and say little about the "
            "program; they get no global efficiency"
        )
    pairs = zip(columns, series.on_cpu, strict=True)
    if losses := [1 - on for each, on in pairs if on < ALWAYS_ON_CPU and not each.shares_cores]:
        yield (
            f"ranks were descheduled or blocked for up to {max(losses):.0%} of their time outside "
            "MPI; only the figures by CPU time leave that out"
        )
    yield from _notes_on_computation(series) if series.kinds else ()
    if any(each.is_partial for each in columns):
        yield "an interrupted run's figures end where its record does, and it is not compared"
    if not series.is_of_solves and any(each.identity.threads is None for each in columns):
        yield "some files do not record their threads, and each of their ranks counts as one core"
    if any(each.is_estimate for each in columns):
        yield (
            "in the runs marked as estimates, threads computed outside OpenMP; their number and "
            "their useful time come from samples"
        )
    of_threads = zip(columns, series.medians("covers_threads"), strict=True)
    if any((each.identity.threads or 1) > 1 and covers != 1 for each, covers in of_threads):
        yield (
            "some runs' efficiencies cover only their ranks, so what their threads lose shows in "
            "the computation scalability"
        )
    if np.isnan(series.medians("transfer_efficiency")).any():
        yield "serialisation and transfer efficiency need a complete record of a run's messages"


def document(series: Series) -> dict[str, Any]:
    """Return a study for `--json`. The comparisons of an unknown kind of scaling are under `if`."""
    certain = series.metrics(series.kinds[0]) if series.kind and series.kinds else {}
    possible = {} if certain else {kind: series.metrics(kind) for kind in series.kinds}
    own = {name: series.medians(name).tolist() for name in ("seconds", *_HYBRID_EFFICIENCIES)}
    columns = [
        {
            **{key: getattr(each.identity, key) for key in ("ranks", "threads", "cores", "nodes")},
            **{"grid": each.identity.grid or None, "problem": each.identity.problem},
            **{"runs": each.names, "shares_cores": each.shares_cores, "partial": each.is_partial},
            **{name: values[n] for name, values in own.items()},
            **{"on_cpu": series.on_cpu[n], "threads_estimated": each.is_estimate},
            **{name: certain[name][n] if certain else None for name in _COMPARISONS},
            "if": {kind: {k: v[n] for k, v in of.items()} for kind, of in possible.items()},
        }
        for n, each in enumerate(series.columns)
    ]
    return {
        **{"title": series.title, "program": series.runs[0].identity.program},
        **{"scaling": series.kind, "clock": "cpu" if series.uses_cpu_time else "wall"},
        **{"columns": columns, "notes": list(notes(series))},
    }


def _comparisons(series: Series, kind: str) -> list[Row]:
    """Return the rows of the speed-up, the global efficiency and the scalabilities, in order."""
    metrics, label = series.metrics(kind), None if series.kind else kind
    tree = {
        "speedup": (0, "Speed-up" if kind == STRONG else "Scaled speed-up"),
        "global_efficiency": (0, "Global efficiency"),
        **_SCALABILITIES,
    }
    if series.uses_cpu_time:
        tree["computation_scalability"] = 1, "Computation scalability, by CPU time"
    omitted = [name for name in _OPTIONAL if np.isnan(metrics[name]).all()]
    omitted += ["on_cpu_scalability"] * bool(np.isnan(metrics["on_cpu_scalability"][1:]).all())
    return [
        Row(name, title, metrics[name].tolist(), depth + bool(label), label)
        for name, (depth, title) in tree.items()
        if name not in omitted
    ]


def _facts(series: Series) -> Iterator[Row]:
    """Yield the rows that say what each column's runs were."""
    identities = [each.identity for each in series.columns]
    if not series.has_one_problem:
        title = "Problem" if series.is_of_solves else "Arguments"
        yield Row("problem", title, [own.differing_arguments(identities) for own in identities])
    if identities[0].grid:
        yield Row("grid", "Grid", [own.grid for own in identities])
    yield Row("nodes", "Nodes", [own.nodes for own in identities])
    yield Row("runs", "Runs", [len(each.names) for each in series.columns])


def _notes_on_computation(series: Series) -> Iterator[str]:
    """Yield notes on the clock and the counters from which the computation is compared."""
    threaded = [each for each in series.columns if (each.identity.threads or 1) > 1]
    if (np.isnan(series.on_cpu) & np.isfinite(series.medians("on_cpu"))).any():
        outcome = "is not compared" if series.uses_cpu_time else "may include descheduled time"
        yield (
            "in some runs with threads, the first thread left its CPU, and the others' CPU time is "
            f"not known; the computation of those runs {outcome}"
        )
    if np.isnan(series.metrics(series.kinds[0])["ipc_scalability"]).any():
        yield "instruction, IPC and frequency scalability need counts of instructions and cycles"
    elif threaded:
        yield "the counts of instructions and cycles include those of threads that spin while idle"


def _in_prose(row: Row) -> str:
    """Return a row's title as it is written within a sentence."""
    title = row.title.partition(",")[0]
    return title if title.startswith(("MPI", "OpenMP", "IPC")) else title[0].lower() + title[1:]
