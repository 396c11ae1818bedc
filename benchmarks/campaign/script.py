"""The script of one job. Only the site's set-up lines are code; all else is quoted."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from solvemeter.benchmarks.campaign.attempt import ENDED, REQUEUED, RESULT, SAMPLES, STARTED
from solvemeter.benchmarks.campaign.schedulers import SCHEDULERS
from solvemeter.benchmarks.campaign.settings import Settings
from solvemeter.benchmarks.campaign.sweep import Job
from solvemeter.harness.launch.launchers import launch_words
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.storage.configuration import MeasurementOptions

_FLAGS = {"faults": "fault", "sample_seconds": "sample-interval", "idle_seconds": "idle"}
_OF_RANKS_ALONE = ("events", "counter_source")


def job_script(job: Job, settings: Settings, label: str, folder: Path) -> str:
    site, scheduler = settings.site, SCHEDULERS[settings.site.scheduler]
    measurement = {
        option.name: value
        for option in fields(MeasurementOptions)
        if (value := getattr(settings.measurement, option.name)) != option.default
    }
    of_nodes = {key: value for key, value in measurement.items() if key not in _OF_RANKS_ALONE}
    measurement.pop("idle_seconds", None)
    work = (
        ["kernel", job.kernel, f"--size={job.size}"]
        if job.kernel
        else ["run", *_as_flags(job.run_options())]
    )
    commands = (
        [*SOLVEMETER, "measure", "-o", SAMPLES, f"--nodes={job.nodes}", *_as_flags(of_nodes), "--"],
        launch_words(job, site),
        [*SOLVEMETER, *work, *_as_flags(measurement), "-o", RESULT],
    )
    as_root = " OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1" * (os.geteuid() == 0)
    lines = [
        "#!/bin/bash",
        *(
            f"{scheduler.PREFIX} {line}"
            for line in (*scheduler.directives(label, job.nodes, site), *site.directives)
        ),
        f"solvemeter_folder={shlex.quote(str(folder))}",
        'cd "$solvemeter_folder" || exit 2',
        "# A job that is started twice has lost its place in the chain.",
        f"if [ -e {STARTED} ]; then touch {REQUEUED}; exit 1; fi",
        f'echo "{scheduler.ID_VARIABLE}" > {STARTED}',
        f"""trap 'echo $? > "$solvemeter_folder/{ENDED}"' EXIT""",
        "trap 'exit 143' TERM INT HUP USR2",
        f"export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1{as_root}",
        *site.setup,
        'cd "$solvemeter_folder" || exit 2',
        " \\\n  ".join(map(shlex.join, commands)),
    ]
    return "\n".join(lines) + "\n"


def _as_flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if value is None or (name == "faults" and not value):
            continue
        if isinstance(value, tuple):
            value = ("x" if name == "grid" else ",").join(map(str, value)) or "none"
        flags.append(f"--{_FLAGS.get(name, name.replace('_', '-'))}={value}")
    return flags
