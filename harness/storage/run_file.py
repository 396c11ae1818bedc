"""Writing the file of one run. The layout is in docs/formats.md."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from solvemeter.harness import machine
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.job import JobEnergy
from solvemeter.harness.energy.node import NodeEnergy, seconds_of
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.meters.base import UNITS
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.hdf5 import RUN_FORMAT, TableWriter, create_file, write_attributes

TABLES = (
    "phases",
    "ranks",
    "rank_phases",
    "bursts",
    "events",
    "energy",
    "sensors",
    "samples",
    "absent_meters",
    "faults",
    "repetitions",
)


class RunWriter:
    def __init__(self, file: h5py.File, timeline: Timeline, options: MeasurementOptions) -> None:
        self._file, self.timeline, self._options = file, timeline, options
        self.tables = {name: TableWriter(file, name) for name in TABLES}
        self.energy = JobEnergy(timeline.boundaries, options.watts_per_core)
        self._hosts: list[str] = []
        self._absences: dict[str, None] = {}

    def add_samples(self, node: str, samples: NodeSamples, origin_ns: int) -> None:
        sensors = self.tables["sensors"]
        for number, series in enumerate(samples.series.values(), sensors.rows):
            self.tables["samples"].append(
                {
                    "sensor": np.full(len(series.values), number, np.int32),
                    "time_seconds": seconds_of(series, origin_ns),
                    "value": np.asarray(series.values),
                }
            )
        sensors.append_rows(
            [
                {
                    "node": node,
                    "meter": series.meter,
                    "name": series.sensor.name,
                    "quantity": series.sensor.quantity,
                    "unit": UNITS[series.sensor.quantity],
                    "component": series.sensor.component,
                    "update_seconds": series.sensor.update_seconds,
                    "wrap_joules": series.sensor.wrap_joules,
                }
                for series in samples.series.values()
            ]
        )
        self.tables["absent_meters"].append_rows(
            [{"node": node, "meter": meter, "reason": why} for meter, why in samples.absent.items()]
        )
        asked_for = {*(self._options.meters or ()), *["site"] * bool(self._options.meter_command)}
        for meter in sorted(asked_for & set(samples.absent)):
            self._absences[f"the meter {meter} is not available: {samples.absent[meter]}"] = None

    def add_energy(
        self,
        node: str,
        energy: NodeEnergy,
        cpu_seconds: Floats | None,
        is_cpu_complete: bool = True,
    ) -> None:
        self._hosts.append(node)
        rows = self.energy.add_node(node, energy, cpu_seconds, is_cpu_complete)
        phases = np.array(self.timeline.phases, object)[rows["interval"]]
        self.tables["energy"].append({"phase": phases} | rows)

    def finish(
        self,
        configuration: Mapping[str, Any],
        provenance: Mapping[str, Any],
        result: Mapping[str, Any],
        notes: Sequence[str] = (),
    ) -> None:
        timeline, energy = self.timeline, self.energy
        if timeline.phases:
            self.tables["phases"].append(
                {
                    "phase": timeline.phases,
                    "repetition": timeline.repetitions,
                    "start_seconds": timeline.boundaries[:-1],
                    "end_seconds": timeline.boundaries[1:],
                    "energy_joules": energy.interval_joules,
                    "measured": np.full(len(timeline.phases), energy.is_measured),
                    "too_short": energy.too_short,
                }
            )
        origin = datetime.fromtimestamp(timeline.origin_unix_seconds, UTC).isoformat()
        facts = {"clock_origin": origin, "hosts": self._hosts, "cpu": machine.cpu_description()}
        facts["user"] = machine.user_name()
        write_attributes(self._file, "configuration", configuration)
        write_attributes(self._file, "provenance", facts | machine.versions() | dict(provenance))
        all_notes = [*notes, *self._absences, *energy.notes()]
        figures = {"seconds": timeline.seconds, **energy.figures(), "notes": all_notes}
        write_attributes(self._file, "result", dict(result) | figures)


@contextmanager
def create_run_file(
    path: Path, kind: str, timeline: Timeline, options: MeasurementOptions
) -> Iterator[RunWriter]:
    """`kind` is solve, program, command or monitor."""
    with create_file(path, RUN_FORMAT) as file:
        file.attrs["kind"] = kind
        yield RunWriter(file, timeline, options)
