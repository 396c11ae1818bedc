"""Export of a run as an OTF2 archive, with regions for spans and metrics for counters and power.

An archive consists of an anchor file NAME.otf2, a definitions file NAME.def, and a directory NAME
with the events.
"""

import math
import re
import shutil
import tempfile
from collections import Counter
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from solvemeter.analysis.formats.viewers.otf2_process import run_in_child_process
from solvemeter.analysis.formats.viewers.spans import (
    COMPUTING,
    Edge,
    RunTimeline,
    Thread,
    nanoseconds,
)
from solvemeter.analysis.traces.power import PowerCurve
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import (
    make_folder,
    naming_failure,
    require_free,
    require_not_input,
    reserving,
)

_SUFFIX = ".otf2"
_LOCAL_FILE = re.compile(r"\d+\.(evt|def)")


def write(run: RunTimeline, output: Path, force: bool, source: Path) -> list[Path]:
    """Write a run's timeline as an OTF2 archive, and return the paths written.

    `output` is the archive's anchor file, NAME.otf2, or a directory in which to create traces.otf2.
    `force` allows an existing archive to be replaced, but the run's own file, `source`, is never
    overwritten.
    """
    if not find_spec("otf2"):
        raise InputError("export otf2 needs OTF2's Python bindings; run: pip install otf2")
    if output.suffix != _SUFFIX:
        make_folder(output)
        output = output / f"traces{_SUFFIX}"
    paths = anchor, definitions, events = output, output.with_suffix(".def"), output.with_suffix("")
    # The directory of an earlier archive is deleted with its contents, so check those too.
    for path in (*paths, *events.glob("*")):
        require_not_input(path, [source])
    with reserving(anchor, force), reserving(definitions, force), naming_failure(anchor):
        _require_free(paths, force)
        with tempfile.TemporaryDirectory(prefix=".solvemeter-", dir=anchor.parent) as folder:
            run_in_child_process(partial(_write_archive, run, folder, anchor.stem))
            _require_free(paths, force)
            anchor.unlink(missing_ok=True)
            shutil.rmtree(events, ignore_errors=True)
            for path in reversed(paths):
                Path(folder, path.name).replace(path)
    return list(paths)


def _write_archive(run: RunTimeline, folder: str, name: str) -> None:
    import otf2

    with otf2.writer.open(folder, name, timer_resolution=10**9) as archive:
        writer = _Writer(otf2, archive, run)
        for edge in run.edges():
            writer.add_edge(edge)
        for curve in run.power():
            writer.add_power(curve)


def _require_free(paths: tuple[Path, Path, Path], force: bool) -> None:
    """Raise an error if a path of the OTF2 archive exists and may not be replaced.

    Even with `force`, a directory is replaced only if it contains nothing but OTF2's own files.
    """
    *files, events = paths
    for path in files:
        require_free(path, force)
    if events.exists() and not (force and _holds_only_events(events)):
        raise InputError(f"{events} exists, and the archive needs that name; choose another")


def _holds_only_events(folder: Path) -> bool:
    return folder.is_dir() and all(_LOCAL_FILE.fullmatch(path.name) for path in folder.iterdir())


class _Writer:
    """A writer of span edges and power curves to an open OTF2 archive."""

    def __init__(self, otf2: Any, archive: Any, run: RunTimeline) -> None:
        self._otf2, self._archive, self._run = otf2, archive, run
        self._define = archive.definitions
        self._job = self._define.system_tree_node("job", class_name="machine")
        self._totals: Counter[tuple[Thread, str]] = Counter()
        # The bindings search all definitions on each call, which is slower than writing an event.
        self._events_of, self._region = cache(self._define_thread), cache(self._define_region)
        self._attribute, self._counter = cache(self._define_attribute), cache(self._define_counter)
        for rank in run.nodes:
            self._events_of(Thread(rank, 0))

    def add_edge(self, edge: Edge) -> None:
        events, details = self._events_of(edge.thread), edge.details
        if edge.kind == "burst" and not edge.begins:
            for event, count in details.items():
                self._totals[edge.thread, event] += count
                events.metric(edge.time_ns, self._counter(event), self._totals[edge.thread, event])
        if edge.name == COMPUTING and edge.kind == "burst":
            return  # Viewers show time outside MPI as the enclosing phase.
        region = self._region(edge.name, edge.kind == "call")
        if edge.begins:
            attributes = {self._attribute(name): value for name, value in details.items()}
            events.enter(edge.time_ns, region, attributes or None)
        else:
            events.leave(edge.time_ns, region)

    def add_power(self, curve: PowerCurve) -> None:
        otf2, name = self._otf2, f"Power: {curve.component}"
        group = self._define.location_group(
            f"meters of {curve.node or 'the job'}", system_tree_parent=self._node(curve.node)
        )
        events = self._archive.event_writer(name, type=otf2.LocationType.METRIC, group=group)
        metric = self._define.metric(name, unit="W", metric_mode=otf2.MetricMode.ABSOLUTE_NEXT)
        for seconds, watts in zip(curve.edges_seconds, curve.watts, strict=False):
            if math.isfinite(watts):
                events.metric(nanoseconds(seconds), metric, float(watts))

    def _node(self, name: str | None) -> Any:
        if name is None:
            return self._job
        return self._define.system_tree_node(name, class_name="node", parent=self._job)

    def _define_thread(self, thread: Thread) -> Any:
        node = self._node(self._run.nodes[thread.rank])
        group = self._define.location_group(f"MPI Rank {thread.rank}", system_tree_parent=node)
        return self._archive.event_writer(f"thread {thread.number}", group=group)

    def _define_region(self, name: str, is_mpi: bool) -> Any:
        paradigm = self._otf2.Paradigm.MPI if is_mpi else self._otf2.Paradigm.USER
        return self._define.region(name, paradigm=paradigm)

    def _define_attribute(self, name: str) -> Any:
        return self._define.attribute(name, type=self._otf2.Type.INT64)

    def _define_counter(self, event: str) -> Any:
        mode, kind = self._otf2.MetricMode.ACCUMULATED_START, self._otf2.Type.INT64
        return self._define.metric(event, unit="#", metric_mode=mode, value_type=kind)
