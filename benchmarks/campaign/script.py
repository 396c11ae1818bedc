"""The script of one job. Only the site's set-up lines are code; all else is quoted."""

import os
import shlex
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from solvemeter.benchmarks.campaign.attempt import ENDED, REQUEUED, RESULT, SAMPLES, STARTED
from solvemeter.benchmarks.campaign.schedulers import SCHEDULERS
from solvemeter.benchmarks.campaign.settings import Settings
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.benchmarks.campaign.sweep import Job
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.storage.configuration import COUNTER_OPTIONS, RunConfig
from solvemeter.harness.storage.settings import declarations


def job_script(job: Job, settings: Settings, label: str, folder: Path) -> str:
    site, scheduler, nodes = settings.site, SCHEDULERS[settings.site.scheduler], job.nodes
    measurement = asdict(settings.measurement)
    of_nodes = _as_flags({k: v for k, v in measurement.items() if k not in COUNTER_OPTIONS})
    del measurement["idle_seconds"]
    commands = (
        [*SOLVEMETER, "measure", "-o", SAMPLES, f"--nodes={nodes}", *of_nodes, "--"],
        *_work(job, site, measurement, label),
    )
    directives = [*scheduler.directives(label, nodes, site), *site.directives]
    directives += scheduler.SURVIVE_LOST_NODE if job.run.checkpoint_dir else ()
    launcher = os.environ.get("SOLVEMETER_MPIEXEC")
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
        *([f"export SOLVEMETER_MPIEXEC={shlex.quote(launcher)}"] if launcher else []),
        *site.setup,
        'cd "$solvemeter_folder" || exit 2',
        " \\\n  ".join(map(shlex.join, commands)),
    ]
    if job.run.checkpoint_dir:
        lines[-1] += f" &&\n  rm -r -- {shlex.quote(_own_checkpoints(job, label))}"
    return "\n".join(lines) + "\n"


def _work(job: Job, site: Site, measurement: dict[str, Any], label: str) -> list[list[str]]:
    """The ranks are placed when the job runs, since only then are its hosts known."""
    placing = {"placement": job.placement, "nodes": job.nodes}
    placing |= {
        name: getattr(site, name) for name in ("cores_per_node", "launcher", "launcher_options")
    }
    if job.kernel:
        launch = [*SOLVEMETER, "launch", f"--ranks={job.ranks}", *_as_flags(placing), "--"]
        flags = _as_flags({"size": job.run.size} | measurement)
        return [launch, [*SOLVEMETER, "kernel", job.kernel, *flags, "-o", RESULT]]
    settings = asdict(job.run) | measurement | placing
    if job.run.checkpoint_dir:
        settings["checkpoint_dir"] = _own_checkpoints(job, label)
    return [[*SOLVEMETER, "run", *_as_flags(settings), "-o", RESULT]]


def _own_checkpoints(job: Job, label: str) -> str:
    return str(Path(job.run.checkpoint_dir or "", label))


def _as_flags(values: dict[str, Any]) -> list[str]:
    """The dimensions, and whatever else is not at its default."""
    flags = []
    for name, value in values.items():
        declared = declarations(RunConfig)[name]
        if value is None or (value == declared.default and not declared.dimension):
            continue
        if declared.flag and declared.flag.is_repeated:
            flags += [f"{declared.flags[0]}={each}" for each in value]
            continue
        if isinstance(value, tuple):
            value = ("x" if name == "grid" else ",").join(map(str, value)) or "none"
        flags.append(f"{declared.flags[0]}={value}")
    return flags
