"""The report of many jobs: statistics, distributions, scaling and paired costs."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from solvemeter.analysis.jobs.schema import count_values
from solvemeter.analysis.jobs.selection import TARGETS, Selection
from solvemeter.analysis.report.drawing import colour, histogram, logarithmic, new_figure
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.harness.storage.configuration import DIMENSIONS

# Settings that a campaign does not sweep, but in which the two of a pair must not differ either.
_OTHER_SETTINGS = ("grid", "matrix", "fault_mode", "mtbf_seconds")
COLUMNS = (*DIMENSIONS, *_OTHER_SETTINGS, "flags", "solve_seconds")
_USUAL_SPLITS = ("solver", "kernel", "nodes", "size", "placement", "precision", "tolerance")
_INTERVALS = ("checkpoint_every", "mtbf_seconds")
_BASELINES = ("lu", "scalapack")  # The first that a table has is what the others are divided by.
_MOST_GROUPS, _MOST_POINTS = 24, 20_000
_FREE_IN_A_PAIR = ("nodes", "block", "checkpoint_dir")
_SETTINGS = [name for name in (*DIMENSIONS, *_OTHER_SETTINGS) if name not in _FREE_IN_A_PAIR]


def jobs_chapter(
    title: str, selection: Selection, notes: Sequence[str], splits: Sequence[str]
) -> Chapter:
    jobs = selection.jobs.with_columns(energy_wh=pl.col("energy_joules") / 3600)
    labels = {"energy_wh": f"Energy (Wh{', estimate' if selection.energy_is_estimate else ''})"}
    labels |= {t.column: f"{t.title} ({t.unit})" for name, t in TARGETS.items() if name != "energy"}
    labels = {column: label for column, label in labels.items() if jobs[column].count()}
    if flags := count_values(jobs["flags"].str.split(" ").explode()):
        notes = [f"flags on the jobs used: {flags}", *notes]
    chapter = Chapter(title, [*selection.notes, *notes])
    if labels:
        splits = splits or [n for n in _USUAL_SPLITS if jobs[n].drop_nulls().n_unique() > 1]
        chapter.blocks.extend([_statistics(jobs, labels), _distributions(jobs, labels)])
        chapter.blocks.extend(_split_by(name, jobs, labels) for name in splits)
        chapter.blocks.extend(
            [*_energy_against_runtime(jobs, labels), *_scaling(jobs), *_paired_costs(jobs, labels)]
        )
    return chapter


def _statistics(jobs: pl.DataFrame, labels: dict[str, str]) -> Block:
    rows = []
    for column, label in labels.items():
        values = jobs[column].drop_nulls()
        quantiles = (values.quantile(share, "linear") for share in (0, 0.25, 0.5, 0.75, 1))
        rows.append([label, len(values), values.mean(), values.std(), *quantiles])
    headings = ["", "Jobs", "Mean", "Deviation", "Minimum", "25%", "Median", "75%", "Maximum"]
    return Block("Statistics", "", headings, rows)


def _distributions(jobs: pl.DataFrame, labels: dict[str, str]) -> Block:
    figure, panels = new_figure(len(labels))
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        histogram(axes, jobs[column].drop_nulls().to_numpy(), label)
    return Block("Distributions", figure=figure)


def _split_by(name: str, jobs: pl.DataFrame, labels: dict[str, str]) -> Block:
    counts = jobs[name].drop_nulls().value_counts(name="jobs").sort("jobs", name, descending=True)
    values = counts[name].head(_MOST_GROUPS).sort().to_list()
    names = [f"{value:g}" if isinstance(value, float) else str(value)[:20] for value in values]
    figure, panels = new_figure(len(labels))
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        groups = [jobs[column].filter(jobs[name] == v).drop_nulls().to_numpy() for v in values]
        look = {"boxprops": {"facecolor": colour(4)}, "medianprops": {"color": "black"}}
        axes.boxplot(groups, tick_labels=names, whis=(0, 100), patch_artist=True, **look)  # type: ignore[arg-type]
        axes.set(xlabel=name, ylabel=label)
        axes.tick_params("x", labelrotation=45 if sum(map(len, names)) > 50 else 0)
        low, high = jobs.select(low=pl.min(column), high=pl.max(column)).row(0)
        if high > 30 * low > 0:
            logarithmic(axes, "y")
    text = "Boxes show quartiles, and whiskers the extremes."
    if len(counts) > _MOST_GROUPS:
        text += f" These are the {_MOST_GROUPS} commonest of {len(counts):,} values."
    return Block(f"By {name}", text, figure=figure)


def _energy_against_runtime(jobs: pl.DataFrame, labels: dict[str, str]) -> Iterator[Block]:
    jobs = jobs.filter(pl.col("energy_wh") > 0, pl.col("runtime_seconds") > 0, pl.col("nodes") > 0)
    if jobs.is_empty():
        return
    text = f"A random sample of {_MOST_POINTS:,} jobs." if len(jobs) > _MOST_POINTS else ""
    jobs = jobs.sample(min(len(jobs), _MOST_POINTS), seed=0).sort("solver")
    figure, panels = new_figure(2, row_inches=3.4)
    for axes, per_node in zip(panels, (False, True), strict=True):
        for (solver,), own in jobs.group_by(
            pl.coalesce("solver", "kernel", pl.lit("jobs")), maintain_order=True
        ):
            energy = own["energy_wh"] / own["nodes"] if per_node else own["energy_wh"]
            size, alpha = (5, 0.4) if len(jobs) > 500 else (20, 0.8)
            look: dict[str, Any] = {"alpha": alpha, "linewidths": 0, "rasterized": True}
            axes.scatter(own["runtime_seconds"], energy, size, label=solver, **look)
        suffix = " per node" if per_node else ""
        axes.set(xlabel="Runtime (s)", ylabel=labels["energy_wh"] + suffix)
        logarithmic(axes, "x")
        logarithmic(axes, "y")
        axes.legend(markerscale=2)
    yield Block("Energy against runtime", text, figure=figure)


def _scaling(jobs: pl.DataFrame) -> Iterator[Block]:
    jobs = jobs.filter(pl.col("solve_seconds") > 0, pl.col("tolerance") == pl.min("tolerance"))
    jobs = jobs.drop_nulls(keys := ["solver", "precision", "size", "compute_ranks"])
    if jobs["compute_ranks"].n_unique() < 2:
        return
    medians = jobs.group_by(keys).agg(pl.median("solve_seconds"))
    cases = medians.sort(keys).partition_by("solver", "precision")
    sizes, ranks = (jobs[name].unique().sort().to_list() for name in ("size", "compute_ranks"))
    figure, panels = new_figure(len(cases), row_inches=3.2)
    for axes, case in zip(panels, cases, strict=True):
        for (size,), line in case.group_by("size", maintain_order=True):
            points = line["compute_ranks"], line["solve_seconds"]
            axes.plot(*points, "o-", ms=3, color=colour(sizes.index(size)), label=size)
        title = f"{case['solver'][0]}, {case['precision'][0]}"
        axes.set(title=title, xlabel="Compute ranks", ylabel="Solve time (s)")
        logarithmic(axes, "x")
        logarithmic(axes, "y")
        axes.set_xticks(ranks)
        axes.legend(title="size", fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    text = f"Median solve time at a tolerance of {jobs['tolerance'][0]}."
    yield Block("Scaling", text, figure=figure)


def _paired_costs(jobs: pl.DataFrame, labels: dict[str, str]) -> Iterator[Block]:
    """Each ratio is between configurations that differ in that one setting."""
    jobs = jobs.drop_nulls(["solver", "tolerance", "faults"]).remove(status="superseded")
    energy = "Energy (estimate)" if "estimate" in labels.get("energy_wh", "") else "Energy"
    titles = {"solve_seconds": "Solve time", "runtime_seconds": "Runtime", "energy_wh": energy}
    titles = {column: title for column, title in titles.items() if jobs[column].count()}
    if not titles:
        return
    medians = jobs.group_by(_SETTINGS).agg(
        pl.median(*titles), unrecovered=(pl.col("status") == "unrecovered").any()
    )

    def compare(
        label: str, changed: str, ours: pl.DataFrame, base: pl.DataFrame
    ) -> list[list[object]]:
        free = [changed] if changed == "faults" else [changed, *_INTERVALS]
        keys = [name for name in _SETTINGS if name not in free]
        pairs = ours.join(base, keys, nulls_equal=True, suffix="_base")
        shares = (pl.col(c) / pl.col(f"{c}_base").replace(0, None) for c in titles)
        ratios = pairs.select(shares).median().row(0)
        caveat = " (never recovered)" if pairs["unrecovered"].any() else ""
        return [[label + caveat, len(pairs), *ratios]] if len(pairs) else []

    rows, fault_free = [], medians.filter(faults=0)
    solvers = sorted(medians["solver"].unique(), key=lambda name: (name not in _BASELINES, name))
    for solver in solvers[1:]:
        ours, base = (fault_free.filter(solver=name) for name in (solver, solvers[0]))
        rows += compare(f"{solver} / {solvers[0]}", "solver", ours, base)
    for changed, pool, words in (
        ("tolerance", fault_free, "tolerance {} / none"),
        ("faults", medians, "{} lost / none lost"),
    ):
        varied = pool.filter(pl.col(changed) > 0).sort("solver", changed)
        for (solver, value), ours in varied.group_by("solver", changed, maintain_order=True):
            base = pool.filter(pl.col(changed) == 0)
            rows += compare(f"{solver}, {words.format(value)}", changed, ours, base)
    if rows:
        text = "The median ratio between configurations that differ in nothing else but nodes."
        yield Block("Paired costs", text, ["Comparison", "Pairs", *titles.values()], rows)
