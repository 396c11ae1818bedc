"""Bursts as the model of IPC takes them: with their application, their rates and their weight.

Files of bursts that have to be imported before the model of IPC can read them.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import polars as pl

from solvemeter.analysis.formats.counters import likwid, perf_stat, table
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.loading import load
from solvemeter.analysis.traces.bursts import RATIOS, has_timeline
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS, are_impossible, tells_work
from solvemeter.analysis.traces.reading import sample_bursts
from solvemeter.analysis.traces.scaling import program_and_problem
from solvemeter.errors import InputError
from solvemeter.harness.records.result import counter_column
from solvemeter.harness.storage.hdf5 import is_dataset
from solvemeter.harness.storage.run_file import RunFile, burst_columns, count_bursts, read_run
from solvemeter.text import numbered_lines

_LINES_TRIED = 1000
_KINDS = {"paraver": "a Paraver trace", "counters": "a text file of counters"}


def require_imported(path: Path, *, reads_traces: bool = False) -> None:
    """Refuse a trace or a text file of counters, and name the command that imports it."""
    importer = _importer_of(path)
    if importer and not (reads_traces and importer == "paraver"):
        raise InputError(
            f"{path} is {_KINDS[importer]}; import it first with solvemeter import {importer}, "
            "and give the file that this writes"
        )


def _importer_of(path: Path) -> str | None:
    """Return the subcommand of `import` that reads the file. Its reader reports any other fault."""
    with suppress(InputError, OSError):
        if not path.is_file() or h5py.is_hdf5(path):
            return None
        for _, line in islice(numbered_lines(path), _LINES_TRIED):
            if line.lstrip().startswith("#Paraver"):
                return "paraver"
            if any(reader.recognises(line) for reader in (likwid, perf_stat, table)):
                return "counters"
    return None


CONCURRENCY = "node_concurrency"
#: `stands_for` is 1, or for a sampled burst the number that it was drawn from.
TIME = pl.coalesce("seconds", pl.col(CYCLES) / 1e9) * pl.col("stands_for")
LEAST_BURSTS, MOST_BURSTS = 20, 60_000
#: Of a file with more, only a sample is read.
MOST_HELD_BURSTS = 300_000
_FACTS = (
    *("application", "trace", "cpu", "start_seconds", "seconds", "stands_for", CONCURRENCY, "ipc"),
)


def rate(feature: str) -> pl.Expr:
    """An event counts for each instruction. Models of format 1 name the derived figures."""
    is_derived = feature == CONCURRENCY or feature in RATIOS
    return pl.col(feature) if is_derived else pl.col(feature) / pl.col(INSTRUCTIONS)


def evenly_by_application(bursts: pl.DataFrame, weight: pl.Expr = TIME) -> np.ndarray:
    """Weights that add up to 1 in each application."""
    return bursts.select(weight / weight.sum().over("application")).to_series().to_numpy()


def has_all(features: Iterable[str]) -> pl.Expr:
    return pl.all_horizontal(pl.col(INSTRUCTIONS) > 0, *(pl.col(f).is_not_null() for f in features))


def events_of(bursts: pl.DataFrame) -> list[str]:
    """Of `training_bursts`, those that say what a burst did."""
    return [name for name in bursts.columns if name not in (*_FACTS, INSTRUCTIONS, CYCLES)]


def cpus_of(bursts: pl.DataFrame) -> list[str]:
    """Return the CPUs that the bursts ran on. Imported traces and tables do not name theirs."""
    return sorted(bursts["cpu"].drop_nulls().unique())


def application_of_run(run: RunFile, path: Path) -> str:
    settings = run.attributes["configuration"]
    named = settings | settings.get("parameters", {})
    program = program_and_problem(run)[0] if run.kind == "traced" else path.stem
    return str(named.get("application") or named.get("solver") or program)


def bursts_of(
    path: Path, application: str | None = None, name: Path | None = None, most: int | None = None
) -> pl.DataFrame:
    """Read a file's bursts with their `application`, `seconds` and `cpu`.

    If there are more than `most`, a sample is read. `name` is how the user knows the file.
    """
    name = name or path
    require_imported(path)
    if is_dataset(path) or INSTRUCTIONS not in burst_columns(path):
        raise InputError(
            f"{name} has no hardware counters: the model needs {INSTRUCTIONS} for each burst; "
            "solvemeter doctor says whether a machine counts them"
        )
    if most is not None and count_bursts(path) > most:
        bursts = sample_bursts(path, most)
    else:
        bursts = load(path, ["bursts"]).tables["bursts"].with_columns(stands_for=1.0)
    run = read_run(path)
    bursts = bursts.with_columns(cpu=pl.lit(run.provenance.cpu, pl.String))
    if has_timeline(bursts):
        application = application or application_of_run(run, path)
        bursts = bursts.with_columns(seconds=pl.col("end_seconds") - pl.col("start_seconds"))
    if application:
        bursts = bursts.with_columns(application=pl.lit(application))
    return with_columns_present(bursts, CYCLES).with_columns(trace=pl.lit(str(name)))


def multiplexing_notes(bursts: pl.DataFrame) -> list[str]:
    """Return a note if some of a file's counts were scaled up from a part of their time."""
    if "counted_share" not in bursts.columns or not (bursts["counted_share"] < 1).any():
        return []
    return [f"{bursts['trace'][0]}: some counts are estimates, since perf multiplexed the counters"]


def run_files(paths: Sequence[Path]) -> list[Path]:
    """A folder gives its runs."""
    return [file for path in paths for file in sorted(path.rglob("run.h5")) or [path]]


def training_bursts(
    paths: Sequence[Path], notes: list[str], most: int = MOST_BURSTS
) -> pl.DataFrame:
    """Those with an IPC, in an order that depends only on what they are."""
    files = run_files(paths)
    frames, left_out = [], set[str]()
    for file in files:
        bursts, run = bursts_of(file, most=max(most, MOST_HELD_BURSTS)), read_run(file, ["events"])
        if not bursts[CYCLES].count():
            raise InputError(f"{file} has no {CYCLES}, and so no IPC to learn from or to test on")
        counted = {counter_column(event) for event in run.counted_events()} & set(bursts.columns)
        counters = sorted(counted | {INSTRUCTIONS, CYCLES})
        times = {event for event in counters if not tells_work(event)} - {INSTRUCTIONS, CYCLES}
        counts = {event: bursts[event].to_numpy() for event in counters}
        usable = bursts.filter(pl.col("ipc") > 0, TIME > 0, ~are_impossible(counts, len(bursts)))
        is_sample = len(bursts) < count_bursts(file)
        if len(usable) < len(bursts):
            count = bursts["stands_for"].to_numpy().sum() - usable["stands_for"].to_numpy().sum()
            about = "an estimated " * is_sample
            notes.append(f"{file}: bursts without an IPC, left out: {about}{count:,.0f}")
        usable = with_columns_present(usable, *_FACTS).select(*_FACTS, *counters).drop(times)
        frames.append(_sample(usable.sort(pl.all()), most // len(files)))
        if is_sample or len(frames[-1]) < len(usable):
            notes.append(f"{file}: a weighted sample of {len(frames[-1]):,} bursts is used")
        notes += multiplexing_notes(bursts)
        left_out |= times
    if left_out:
        notes.append(f"not used, since they count time: {', '.join(sorted(left_out))}")
    bursts = pl.concat(frames, how="diagonal_relaxed")
    if len(cpus := cpus_of(bursts)) > 1:
        raise InputError(f"a model is of one CPU, and the files are from {' and '.join(cpus)}")
    if len(bursts) < LEAST_BURSTS:
        raise InputError(f"the files have fewer than {LEAST_BURSTS} bursts with an IPC")
    bursts = bursts.select(*_FACTS, INSTRUCTIONS, CYCLES, *sorted(events_of(bursts)))
    # Sums are taken chunk by chunk, and would round differently.
    return bursts.sort("application", "trace", maintain_order=True).rechunk()


def choose_features(bursts: pl.DataFrame, notes: list[str]) -> list[str]:
    """The most events that the most time has counted together, and the concurrency if it varies."""
    events, weights = events_of(bursts), evenly_by_application(bursts)
    is_counted = bursts.select(CYCLES, *events).select(pl.all().is_not_null()).to_numpy()[:, 1:]
    sets, places = np.unique(is_counted, axis=0, return_inverse=True)
    shares = np.bincount(places, weights)
    best = max(sets, key=lambda each: each.sum() * shares[(sets >= each).all(axis=1)].sum())
    features = [event for event, is_in in zip(events, best, strict=True) if is_in]
    if rare := [event for event in events if event not in features]:
        notes.append(f"not used, since too few bursts count them with the rest: {', '.join(rare)}")
    if not features:
        notes.append("the bursts count nothing but instructions and cycles, which explains no IPC")
    concurrency = bursts.filter(has_all(features))[CONCURRENCY].to_numpy()
    return features + [CONCURRENCY] * bool(concurrency.max() >= 1.5 * concurrency.min())


def describe_lacking(bursts: pl.DataFrame, features: Sequence[str]) -> str | None:
    """How many of the bursts lack some of the features, and which."""
    bursts = with_columns_present(bursts, *features)
    if not (lacking := len(bursts) - len(bursts.filter(has_all(features)))):
        return None
    absent = [name for name in (INSTRUCTIONS, *features) if bursts[name].null_count()]
    return f"{lacking:,} of {len(bursts):,} bursts lack {', '.join(absent) or 'instructions'}"


def _sample(bursts: pl.DataFrame, most: int) -> pl.DataFrame:
    """Half is drawn by time, so that the few long bursts that make up a run are not missed."""
    if len(bursts) <= most:
        return bursts
    shares = evenly_by_application(bursts) + evenly_by_application(bursts, pl.col("stands_for"))
    chances = np.minimum(1, most * shares / shares.sum())
    is_drawn = np.random.default_rng(0).random(len(bursts)) < chances
    return bursts.with_columns(stands_for=pl.col("stands_for") / chances).filter(is_drawn)
