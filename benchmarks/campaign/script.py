"""The script of one job. Only the site's set-up lines are code; all else is quoted."""

import shlex
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from solvemeter.benchmarks.campaign.attempt import ENDED, REQUEUED, RESULT, SAMPLES, STARTED
from solvemeter.benchmarks.campaign.schedulers import SCHEDULERS
from solvemeter.benchmarks.campaign.settings import Settings
from solvemeter.benchmarks.campaign.sweep import Job
from solvemeter.harness.launch.launchers import plan_launch
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.storage.configuration import COUNTER_OPTIONS, RunConfig
from solvemeter.harness.storage.settings import declarations


def job_script(job: Job, settings: Settings, label: str, folder: Path) -> str:
    site, scheduler, nodes = settings.site, SCHEDULERS[settings.site.scheduler], job.placement.nodes
    # A login node need not have the job's MPI, so only this machine's is asked for its make.
    launch = plan_launch(job.placement, site.launcher or (None if site.is_local else "openmpi"))
    measurement = asdict(settings.measurement)
    of_nodes = _as_flags({k: v for k, v in measurement.items() if k not in COUNTER_OPTIONS})
    del measurement["idle_seconds"]
    work = ["run", *_as_flags(asdict(job.run) | measurement)]
    if job.kernel:
        work = ["kernel", job.kernel, *_as_flags({"size": job.run.size} | measurement)]
    commands = (
        [*SOLVEMETER, "measure", "-o", SAMPLES, f"--nodes={nodes}", *of_nodes, "--"],
        [*launch.command, *site.launcher_options],
        [*SOLVEMETER, *work, "-o", RESULT],
    )
    directives = [*scheduler.directives(label, nodes, site), *site.directives]
    lines = [
        "#!/bin/bash",
        *(f"{scheduler.PREFIX} {line}" for line in directives),
        f"solvemeter_folder={shlex.quote(str(folder))}",
        'cd "$solvemeter_folder" || exit 2',
        "# A job that is started twice has lost its place in the chain.",
        f"if [ -e {STARTED} ]; then touch {REQUEUED}; exit 1; fi",
        f'echo "{scheduler.ID_VARIABLE}" > {STARTED}',
        f"""trap 'echo $? > "$solvemeter_folder/{ENDED}"' EXIT""",
        "trap 'exit 143' TERM INT HUP USR2",
        shlex.join(["export", *map("=".join, launch.environment.items())]),
        *site.setup,
        'cd "$solvemeter_folder" || exit 2',
        " \\\n  ".join(map(shlex.join, commands)),
    ]
    return "\n".join(lines) + "\n"


def _as_flags(values: dict[str, Any]) -> list[str]:
    """The dimensions, and whatever else is not at its default."""
    flags = []
    for name, value in values.items():
        declared = declarations(RunConfig)[name]
        if value is None or (value == declared.default and not declared.dimension):
            continue
        if isinstance(value, tuple):
            value = ("x" if name == "grid" else ",").join(map(str, value)) or "none"
        flags.append(f"{declared.flags[0]}={value}")
    return flags
