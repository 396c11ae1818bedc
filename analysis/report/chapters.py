"""Choosing the chapters of a report from its input files, and writing the report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import polars as pl

from solvemeter.analysis.comparison.configurations import read_for_comparison
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.formats.conversion import LOG_READERS
from solvemeter.analysis.jobs import selection
from solvemeter.analysis.jobs.columns import Where, resolve_columns
from solvemeter.analysis.jobs.dataset import read_flips, read_nodes
from solvemeter.analysis.report.export import save_figure
from solvemeter.analysis.report.jobs_chapter import COLUMNS, jobs_chapter
from solvemeter.analysis.report.page import Chapter, named_figures, render
from solvemeter.analysis.report.run_chapter import run_chapter
from solvemeter.analysis.report.scaling_chapter import scaling_chapter
from solvemeter.analysis.report.silent_errors import silent_error_chapters
from solvemeter.analysis.report.workload_chapter import workload_chapter
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS, describes_work
from solvemeter.analysis.traces.identity import identify, run_titles
from solvemeter.analysis.traces.span import EVERYTHING, Selection
from solvemeter.analysis.traces.studies import (
    group_runs,
    matching_runs,
    notes_on_left_out,
    read_runs,
    why_no_study,
    with_job_settings,
)
from solvemeter.errors import InputError
from solvemeter.harness.storage.hdf5 import is_dataset, read_about
from solvemeter.harness.storage.output import (
    Output,
    make_folder,
    require_free,
    require_not_input,
    reserving,
)
from solvemeter.harness.storage.run_file import RunFile, read_run

_MAX_CHAPTERS = 12
_MIN_RUNS_FOR_STATISTICS = 4
# The published statistics of C6EnPLS include its superseded runs and those without metadata.
_STATUSES = (*selection.RAN_TO_THE_END, "superseded", "unknown")


@dataclass(frozen=True)
class Request:
    """The options of `solvemeter report` that affect its content.

    `splits` names the columns by which to split the distributions. `scaling` is the kind of scaling
    that the user chose, and `selection` restricts the chapters on runs and on their scaling.
    """

    splits: Sequence[str] = ()
    where: Where = ()
    tariff: Tariff = field(default_factory=Tariff)
    ipc_model: Path | None = None
    scaling: str | None = None
    selection: Selection = EVERYTHING


def build_chapters(paths: Sequence[Path], request: Request) -> list[Chapter]:
    """Build the chapters of a report on the given runs and datasets.

    Each dataset gets chapters of statistics, and a scheduler's log also one on its workload. The
    first 12 runs get a chapter each. Four or more runs also get chapters on their statistics, each
    scaling series among the runs or in a traced campaign's dataset gets a chapter, and bursts with
    hardware counters get chapters on IPC. The scaling of traces comes first.
    """
    datasets = [path for path in paths if is_dataset(path)]
    runs = [path for path in paths if path not in datasets]
    runs = matching_runs(runs, request.where)
    records = [(path, read_run(path, ["events"])) for path in runs]
    chapters, ipc_chapters = [], _ipc_chapters(records, request.ipc_model)
    records = [(path, run) for path, run in records if run.kind != "counters"]
    runs = [path for path, _ in records]
    for path in datasets:
        about, _ = read_about(path)
        chapters += _jobs_chapters(f"{path.name}: {about.source}", [path], about.notes, request)
        if about.source in LOG_READERS:
            chapters.append(workload_chapter(path, about.time_zone, request.where))
    if len(runs) >= _MIN_RUNS_FOR_STATISTICS:
        cut_short = f"only the first {_MAX_CHAPTERS} runs have their own chapters"
        notes = [cut_short] if runs[_MAX_CHAPTERS:] else []
        programs = {identify(*record).program for record in records}
        of_program = f" of {min(programs)}" if len(programs) == 1 and all(programs) else ""
        chapters += _jobs_chapters(of_program, runs, notes, request)
    of_traces, of_solves = _scaling_chapters([*datasets, *runs], request)
    chapters = of_traces + chapters + of_solves
    run_chapters = []
    for path, title in zip(runs[:_MAX_CHAPTERS], run_titles(records), strict=False):
        chapter = run_chapter(path, request.tariff, selection=request.selection)
        run_chapters.append(replace(chapter, title=title))
    if len(runs) == 1:  # The report of one run opens with its efficiency and its losses.
        return chapters + run_chapters + ipc_chapters
    return chapters + ipc_chapters + run_chapters


def write_report(
    chapters: Sequence[Chapter],
    output: Output,
    folder: Path | None,
    suffix: str,
    width_inches: float | None = None,
    inputs: Sequence[Path] = (),
) -> None:
    """Write the report as an HTML file and, if `folder` is given, each figure as a file there.

    `suffix` and `width_inches` set the format and width of the figure files. No figure may
    overwrite one of the `inputs`, or any other file unless `output.force` is set.
    """
    if folder:
        make_folder(folder)
        figures = {folder / f"{name}.{suffix}": figure for name, figure in named_figures(chapters)}
        for path in figures:
            require_not_input(path, [*inputs, Path(output.target)])
            require_free(path, output.force)
        for path, figure in figures.items():
            with reserving(path, output.force) as picture:
                save_figure(figure, picture, width_inches)
    with output.writing() as temporary:
        temporary.write_text(render(chapters), "utf-8", "backslashreplace")


def _scaling_chapters(
    paths: Sequence[Path], request: Request
) -> tuple[list[Chapter], list[Chapter]]:
    """Build a chapter for each of the first 12 scaling studies, with notes on the runs left out.

    Return those on traces, and then the others. If the user chose a kind of scaling and there is
    no study, one chapter says why.
    """
    runs, reasons = read_runs(paths, request.selection, request.where)
    studies = group_runs(runs, request.scaling, request.selection)
    if request.scaling and not studies:
        return [], [Chapter("Scaling", [why_no_study(runs, reasons)])]
    notes = notes_on_left_out(reasons)
    if studies[_MAX_CHAPTERS:]:
        notes.append(f"only {_MAX_CHAPTERS} of the {len(studies)} scaling studies have chapters")
    of_traces, of_solves = list[Chapter](), list[Chapter]()
    for series in studies[:_MAX_CHAPTERS]:
        (of_solves if series.is_of_solves else of_traces).append(scaling_chapter(series, notes))
    return of_traces, of_solves


def _ipc_chapters(runs: Sequence[tuple[Path, RunFile]], model: Path | None) -> list[Chapter]:
    """Build an IPC chapter for each group of runs that counted the same events on the same CPU.

    At most 12 groups get one. The chapters use the saved `model` if one is given, and otherwise
    train their own. Runs whose counters cannot explain IPC are skipped. Raises `InputError` if that
    leaves none for a given `model`.
    """
    groups = defaultdict(list)
    for path, run in runs:
        events = frozenset(run.counted_events())
        explains_ipc = {INSTRUCTIONS, CYCLES} <= events and any(map(describes_work, events))
        if explains_ipc or run.kind == "counters" or (model and INSTRUCTIONS in events):
            groups[run.provenance.cpu, events].append(path)
    if not groups:
        if model:
            raise InputError("--model needs bursts with hardware counters, but no file has any")
        return []
    from solvemeter.analysis.report import ipc_chapter  # XGBoost is slow to load.

    shown = islice(groups.values(), _MAX_CHAPTERS)
    if model:
        return [ipc_chapter.saved_model_chapter(paths, model) for paths in shown]
    return list(map(ipc_chapter.held_out_chapter, shown))


def _jobs_chapters(
    title: str, paths: Sequence[Path], notes: Sequence[str], request: Request
) -> list[Chapter]:
    """Build a chapter of statistics for each group of the files' jobs that can be pooled.

    The jobs of a group ran under the same conditions, such as CPU and MPI. Only the 12 largest
    groups get a chapter. For runs, `title` is what follows their number, as in " of app".
    """
    splits, are_runs = resolve_columns(request.splits, paths), not is_dataset(paths[0])
    jobs = read_for_comparison(paths, () if are_runs else request.where, [*COLUMNS, *splits])
    if are_runs:  # These were matched already, also by the settings that only a campaign knows.
        jobs = with_job_settings(jobs, paths)
    if request.selection:
        notes = [f"this chapter covers whole jobs, and not only {request.selection}", *notes]
    # A campaign sweeps settings in order to compare them, so they do not separate its jobs.
    is_campaign = "campaign" in jobs.get_column("source", default=pl.Series(dtype=pl.String))
    groups = selection.select_jobs(
        jobs, _STATUSES, () if is_campaign else selection.SEPARATING_SETTINGS
    )
    if conditions := ", ".join(f"{name} = {value}" for name, value in request.where):
        notes = [f"only the jobs with {conditions} are included", *notes]
    if groups[1:]:
        shown = "each has its own chapter"
        if groups[_MAX_CHAPTERS:]:
            shown = f"only the {_MAX_CHAPTERS} largest have chapters"
        notes = [f"the jobs fall into {len(groups)} groups that cannot be pooled; {shown}", *notes]
    shared = notes, splits, read_nodes(paths), request.tariff
    chapters = []
    for group in groups[:_MAX_CHAPTERS]:
        count = len(group.jobs) if groups[1:] else len(paths)
        name = f"{count} run{'s' * (count != 1)}{title}" if are_runs else title
        chapters.append(jobs_chapter(f"{name}, {group.label}".removesuffix(", "), group, *shared))
    subject = f"the runs{title}" if are_runs else title
    return chapters + silent_error_chapters(subject, jobs, read_flips(paths))[:_MAX_CHAPTERS]
