"""Reading bursts for the IPC model, and choosing their features and weights."""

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
from solvemeter.analysis.traces.events import (
    CYCLES,
    INSTRUCTIONS,
    SEVERAL_THREADS,
    are_impossible,
    busy_threads,
    describes_work,
)
from solvemeter.analysis.traces.identity import program_and_arguments
from solvemeter.analysis.traces.reading import sample_bursts
from solvemeter.errors import InputError
from solvemeter.harness.records.result import COUNTED_CPU, RankRow, counter_column
from solvemeter.harness.storage.hdf5 import is_dataset
from solvemeter.harness.storage.run_file import RunFile, burst_columns, count_bursts, read_run
from solvemeter.text import numbered_lines

#: How many lines of a text file are searched for a known format.
_LINES_TRIED = 1000
_IMPORTABLE_FILES = {"paraver": "a Paraver trace", "counters": "a text file of counters"}

#: The column with the number of cores that compute on a burst's node at the same time. That is the
#: number of ranks, times the burst's busy threads.
CONCURRENCY = "node_concurrency"
#: The column with the mean number of threads that a burst's counts come from.
THREADS = "busy_threads"
#: The seconds that a row represents. `stands_for` is 1, or for a sampled burst the number of bursts
#: that it represents. A burst without a duration is taken to have run at 1 GHz.
TIME = pl.coalesce("seconds", pl.col(CYCLES) / 1e9) * pl.col("stands_for")
_MIN_BURSTS = 20
#: With more bursts than this, training takes a sample.
_MAX_BURSTS = 60_000
#: Only a sample is read from a file with more bursts than this.
MAX_HELD_BURSTS = 300_000
#: The columns of a training burst that are not counters.
_METADATA = (
    *("application", "trace", "cpu", "start_seconds", "seconds", "stands_for", CONCURRENCY, "ipc"),
    THREADS,
)


def training_bursts(
    paths: Sequence[Path], notes: list[str], max_bursts: int = _MAX_BURSTS
) -> pl.DataFrame:
    """Read the bursts that have a measured IPC from the files, for training or testing.

    Above `max_bursts`, a weighted sample is taken. The order of the result does not depend on the
    order of the rows or files. What was left out is reported by appending to `notes`. Raise
    `InputError` if a file has no cycle counts, the files are from several CPUs, counts of several
    threads would be pooled with those that cover only one, or there are fewer than 20 bursts.
    """
    files = run_files(paths)
    frames, left_out = [], set[str]()
    threaded, of_one_thread = list[Path](), list[Path]()
    for file in files:
        bursts = bursts_of(file, max_bursts=max(max_bursts, MAX_HELD_BURSTS))
        run = read_run(file, ["events"])
        if not bursts[CYCLES].count():
            raise InputError(f"{file} has no {CYCLES}, and so no IPC to learn from or to test on")
        if bursts.select((pl.col(THREADS) * TIME).sum() > SEVERAL_THREADS * TIME.sum()).item():
            threaded.append(file)
        elif has_timeline(bursts) and COUNTED_CPU not in bursts.columns:
            of_one_thread.append(file)
        counted = {counter_column(event) for event in run.counted_events()} & set(bursts.columns)
        counters = sorted(counted | {INSTRUCTIONS, CYCLES})
        times = {event for event in counters if not describes_work(event)} - {INSTRUCTIONS, CYCLES}
        counts = {event: bursts[event].to_numpy() for event in counters}
        usable = bursts.filter(pl.col("ipc") > 0, TIME > 0, ~are_impossible(counts, len(bursts)))
        is_sample = len(bursts) < count_bursts(file)
        if len(usable) < len(bursts):
            count = bursts["stands_for"].to_numpy().sum() - usable["stands_for"].to_numpy().sum()
            about = "an estimated " * is_sample
            notes.append(f"{file}: bursts without an IPC, left out: {about}{count:,.0f}")
        usable = with_columns_present(usable, *_METADATA).select(*_METADATA, *counters).drop(times)
        frames.append(_sample(usable.sort(pl.all()), max_bursts // len(files)))
        if is_sample or len(frames[-1]) < len(usable):
            notes.append(f"{file}: a weighted sample of {len(frames[-1]):,} bursts is used")
        notes += multiplexing_notes(bursts)
        left_out |= times
    if threaded and of_one_thread:
        raise InputError(
            f"the counts in {threaded[0]} cover several threads, but those in {of_one_thread[0]} "
            "cover only one; record the latter again, or leave it out"
        )
    if left_out:
        notes.append(f"counters left out, as they measure time: {', '.join(sorted(left_out))}")
    bursts = pl.concat(frames, how="diagonal_relaxed")
    if len(cpus := cpus_of(bursts)) > 1:
        raise InputError(f"a model describes one CPU, but the files are from {' and '.join(cpus)}")
    if len(bursts) < _MIN_BURSTS:
        raise InputError(f"the files have fewer than {_MIN_BURSTS} bursts with an IPC")
    bursts = bursts.select(*_METADATA, INSTRUCTIONS, CYCLES, *sorted(_events_of(bursts)))
    # Polars sums chunk by chunk, so without `rechunk` the rounding would depend on the files.
    return bursts.sort("application", "trace", maintain_order=True).rechunk()


def bursts_of(
    path: Path,
    application: str | None = None,
    name: Path | None = None,
    max_bursts: int | None = None,
) -> pl.DataFrame:
    """Read a file's bursts, and add their `application`, `seconds`, `cpu` and `trace` columns.

    The column `busy_threads` is added too, and the node concurrency is multiplied by it.

    If the file has more than `max_bursts`, a weighted sample is read. The column `stands_for` is
    the number of bursts that each row represents. `application` overrides the recorded name. `name`
    replaces the path in messages and in `trace`, for a temporary file. Raise `InputError` if the
    file needs importing or has no instruction counts.
    """
    name = name or path
    require_imported(path)
    if is_dataset(path) or INSTRUCTIONS not in burst_columns(path):
        raise InputError(
            f"{name} has no hardware counters: the model needs {INSTRUCTIONS} for each burst; "
            "solvemeter doctor shows whether a machine counts them"
        )
    if max_bursts is not None and count_bursts(path) > max_bursts:
        bursts = sample_bursts(path, max_bursts)
    else:
        bursts = load(path, ["bursts"]).tables["bursts"].with_columns(stands_for=1.0)
    run = read_run(path, ["ranks"])
    bursts = bursts.with_columns(cpu=_cpu_of_bursts(run)).with_columns(pl.lit(1.0).alias(THREADS))
    if has_timeline(bursts):
        application = application or _application_of_run(run, path)
        bursts = bursts.with_columns(seconds=pl.col("end_seconds") - pl.col("start_seconds"))
        times = {name: bursts[name].to_numpy() for name in {COUNTED_CPU} & {*bursts.columns}}
        threads = pl.Series(THREADS, busy_threads(times, bursts["seconds"].to_numpy()))
        bursts = bursts.with_columns(threads, pl.col(CONCURRENCY) * threads)
    if application:
        bursts = bursts.with_columns(application=pl.lit(application))
    return with_columns_present(bursts, CYCLES).with_columns(trace=pl.lit(str(name)))


def run_files(paths: Sequence[Path]) -> list[Path]:
    """Return the paths, with each directory replaced by the run.h5 files below it.

    A directory that has no such file stays in the list.
    """
    return [file for path in paths for file in sorted(path.rglob("run.h5")) or [path]]


def require_imported(path: Path, *, reads_traces: bool = False) -> None:
    """Raise `InputError` if the file is a Paraver trace or counter text that needs importing.

    The message names the command that imports it. With `reads_traces`, a Paraver trace is accepted.
    """
    importer = _importer_of(path)
    if importer and not (reads_traces and importer == "paraver"):
        raise InputError(
            f"{path} is {_IMPORTABLE_FILES[importer]}; "
            f"import it first with solvemeter import {importer}, and then use the imported file"
        )


def choose_features(bursts: pl.DataFrame, notes: list[str]) -> list[str]:
    """Return the IPC model's features: counter names, and the node concurrency if that varies.

    Bursts may have different sets of counters. The chosen set maximises its size multiplied by the
    time of the bursts that have all of it, with every application weighted equally. The other
    counters are reported by appending to `notes`. The concurrency, which is the number of ranks
    that compute on a node at once, must vary by a factor of at least 1.5.
    """
    events, weights = _events_of(bursts), balanced_weights(bursts)
    is_counted = bursts.select(CYCLES, *events).select(pl.all().is_not_null()).to_numpy()[:, 1:]
    sets, places = np.unique(is_counted, axis=0, return_inverse=True)
    weights_by_set = np.bincount(places, weights)
    best = max(sets, key=lambda each: each.sum() * weights_by_set[(sets >= each).all(axis=1)].sum())
    features = [event for event, is_in in zip(events, best, strict=True) if is_in]
    if rare := [event for event in events if event not in features]:
        names = ", ".join(rare)
        notes.append(f"counters left out, as too few bursts have them with the others: {names}")
    if not features:
        notes.append("the bursts count only instructions and cycles, which cannot explain IPC")
    concurrency = bursts.filter(has_all(features))[CONCURRENCY].to_numpy()
    return features + [CONCURRENCY] * bool(concurrency.max() >= 1.5 * concurrency.min())


def describe_lacking(bursts: pl.DataFrame, features: Sequence[str]) -> str | None:
    """Return a message on how many bursts lack which of the features, or None if none do."""
    bursts = with_columns_present(bursts, *features)
    if not (lacking := len(bursts) - len(bursts.filter(has_all(features)))):
        return None
    absent = [name for name in (INSTRUCTIONS, *features) if bursts[name].null_count()]
    return f"{lacking:,} of {len(bursts):,} bursts lack {', '.join(absent) or 'instructions'}"


def multiplexing_notes(bursts: pl.DataFrame) -> list[str]:
    """Return a note if some counts of one file's bursts are estimates from multiplexed counters."""
    if "counted_share" not in bursts.columns or not (bursts["counted_share"] < 1).any():
        return []
    return [f"{bursts['trace'][0]}: some counts are estimates, since perf multiplexed the counters"]


def cpus_of(bursts: pl.DataFrame) -> list[str]:
    """Return the names of the CPUs that the bursts ran on.

    Imported traces and counter tables do not record their CPU, and so add no name.
    """
    return sorted(bursts["cpu"].drop_nulls().unique())


def rate(feature: str) -> pl.Expr:
    """Return an expression for a feature's value: an event's count per instruction.

    The node concurrency is used as it is, and so are the derived ratios that models of format 1
    have as features.
    """
    is_derived = feature == CONCURRENCY or feature in RATIOS
    return pl.col(feature) if is_derived else pl.col(feature) / pl.col(INSTRUCTIONS)


def has_all(features: Iterable[str]) -> pl.Expr:
    """Return an expression that is true for bursts that have instructions and all the features."""
    return pl.all_horizontal(pl.col(INSTRUCTIONS) > 0, *(pl.col(f).is_not_null() for f in features))


def balanced_weights(bursts: pl.DataFrame, weight: pl.Expr = TIME) -> np.ndarray:
    """Return each burst's weight (by default its time), scaled to sum to 1 per application."""
    return bursts.select(weight / weight.sum().over("application")).to_series().to_numpy()


def _importer_of(path: Path) -> str | None:
    """Return the subcommand of `solvemeter import` that reads a text file, or None.

    An unreadable file also gives None, and is left for its reader to report.
    """
    with suppress(InputError, OSError):
        if not path.is_file() or h5py.is_hdf5(path):
            return None
        for _, line in islice(numbered_lines(path), _LINES_TRIED):
            if line.lstrip().startswith("#Paraver"):
                return "paraver"
            if any(reader.recognises(line) for reader in (likwid, perf_stat, table)):
                return "counters"
    return None


def _cpu_of_bursts(run: RunFile) -> pl.Expr:
    """Return an expression for the CPU that a burst ran on. A job's nodes may differ in it."""
    of_run = pl.lit(run.provenance.cpu, pl.String)
    ranks = run.rows(RankRow) if RankRow.table in run.tables else []
    by_rank = {row.rank: row.cpu for row in ranks if row.cpu}
    return pl.col("rank").replace_strict(by_rank, default=of_run) if by_rank else of_run


def _events_of(bursts: pl.DataFrame) -> list[str]:
    """Return the counter columns of training bursts, other than instructions and cycles."""
    return [name for name in bursts.columns if name not in (*_METADATA, INSTRUCTIONS, CYCLES)]


def _application_of_run(run: RunFile, path: Path) -> str:
    """Return a run's application name: the given one, else its solver, program or file name."""
    settings = run.attributes["configuration"]
    named = settings | settings.get("parameters", {})
    program = program_and_arguments(run)[0] if run.kind == "traced" else path.stem
    return str(named.get("application") or named.get("solver") or program)


def _sample(bursts: pl.DataFrame, count: int) -> pl.DataFrame:
    """Return a weighted random sample of about `count` bursts, or all if there are no more.

    Half is drawn in proportion to time, so that the few long bursts that dominate a run are not
    missed. `stands_for`, the number of bursts that a row represents, is scaled up to compensate.
    """
    if len(bursts) <= count:
        return bursts
    weights = balanced_weights(bursts) + balanced_weights(bursts, pl.col("stands_for"))
    chances = np.minimum(1, count * weights / weights.sum())
    is_drawn = np.random.default_rng(0).random(len(bursts)) < chances
    return bursts.with_columns(stands_for=pl.col("stands_for") / chances).filter(is_drawn)
