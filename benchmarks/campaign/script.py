"""The script of one job. Only the site's set-up lines are code; all else is quoted."""

import os
import shlex
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from solvemeter.benchmarks.campaign import user_command
from solvemeter.benchmarks.campaign.attempt import (
    ENDED,
    REQUEUED,
    RESULT,
    SESSION,
    STARTED,
    Attempt,
)
from solvemeter.benchmarks.campaign.job import Job
from solvemeter.benchmarks.campaign.schedulers import SCHEDULERS
from solvemeter.benchmarks.campaign.settings import Settings
from solvemeter.harness.launch.launchers import THREAD_VARIABLES
from solvemeter.harness.launch.openmpi import EXPORTED
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.records.configuration import (
    COUNTER_OPTIONS,
    PARAMETER,
    VARIABLE,
    PowerLimits,
    RunConfig,
)
from solvemeter.harness.records.settings import declarations


def job_script(job: Job, settings: Settings, attempt: Attempt) -> str:
    label, folder = attempt.label, attempt.folder
    site, scheduler = settings.site, SCHEDULERS[settings.site.scheduler]
    directives = scheduler.directives(label, job.nodes, site)
    if megahertz := job.specification["cpu_frequency_mhz"]:
        directives += [line.format(round(megahertz * 1000)) for line in scheduler.SET_KILOHERTZ]
    directives += site.directives
    directives += scheduler.SURVIVE_LOST_NODE if job.run.checkpoint_dir else ()
    launcher = os.environ.get("SOLVEMETER_MPIEXEC")
    # The user's own command names its files as seen from the campaign's.
    home = shlex.quote(str(settings.path.resolve().parent))
    commands = [*_with_variables(job), *_work(job, settings, attempt)]
    lines = [
        "#!/bin/bash",
        *(f"{scheduler.PREFIX} {line}" for line in directives),
        f"solvemeter_folder={shlex.quote(str(folder))}",
        'cd "$solvemeter_folder" || exit 2',
        "# A job that is started twice has lost its place in the chain.",
        f"if [ -e {STARTED} ]; then touch {REQUEUED}; exit 1; fi",
        f'echo "{scheduler.ID_VARIABLE}" > {STARTED}',
        f"""trap 'echo $? > "$solvemeter_folder/{ENDED}"' EXIT""",
        "# The exit code tells of a scheduler's signal, even if the command exits with 0.",
        "trap 'exit 143' TERM INT HUP QUIT USR1 USR2 XCPU",
        *([f"export SOLVEMETER_MPIEXEC={shlex.quote(launcher)}"] if launcher else []),
        *site.setup,
        f"cd {home} || exit 2" if job.command else 'cd "$solvemeter_folder" || exit 2',
        " \\\n  ".join(map(shlex.join, commands)),
    ]
    if job.run.checkpoint_dir:
        folders = shlex.quote(str(attempt.checkpoints(job.run.checkpoint_dir)).removesuffix("1"))
        lines[-1] += f" &&\n  rm -rf -- {folders}[0-9]*"
    return "\n".join(lines) + "\n"


def _with_variables(job: Job) -> list[list[str]]:
    variables = job.settings_named(VARIABLE)
    if job.command:
        variables |= dict.fromkeys(THREAD_VARIABLES, job.run.threads)
    removed = [f"-u{name}" for name, value in variables.items() if value is None]
    assigned = [f"{name}={value}" for name, value in variables.items() if value is not None]
    return [["env", *removed, *assigned, f"{EXPORTED}={' '.join(variables)}"]] if variables else []


def _work(job: Job, settings: Settings, attempt: Attempt) -> list[list[str]]:
    """The ranks are placed when the job runs, since only then are its hosts known."""
    site, measurement, folder = settings.site, asdict(settings.measurement), attempt.folder
    placing = {"placement": job.placement, "nodes": job.nodes}
    placing |= {
        name: getattr(site, name) for name in ("cores_per_node", "launcher", "launcher_options")
    }
    launch = [*SOLVEMETER, "launch", f"--ranks={job.ranks}"]
    launch += [*_as_flags(placing | {"threads": job.run.threads}), "--"]
    if job.command:
        values = {name: job.specification[name] for name in user_command.SETTINGS}
        values |= job.settings_named(PARAMETER) | {"folder": folder, "output": folder / SESSION}
        words = user_command.words_of(job.command, values, launch)
        return [_recording(job, measurement, folder / RESULT), words]

    # The program has the same output as `measure`, so it records into the spool of `measure`.
    sampling = _recording(job, measurement, Path(RESULT))
    del measurement["idle_seconds"]
    if job.kernel:
        flags = _as_flags({"size": job.run.size} | measurement)
        return [sampling, launch, [*SOLVEMETER, "kernel", job.kernel, *flags, "-o", RESULT]]
    run = asdict(job.run) | measurement | placing
    if job.run.checkpoint_dir:
        run["checkpoint_dir"] = str(attempt.checkpoints(job.run.checkpoint_dir))
        run["resume"] = attempt.number > 1
    return [sampling, [*SOLVEMETER, "run", *_as_flags(run), "-o", RESULT]]


def _recording(job: Job, measurement: dict[str, Any], output: Path) -> list[str]:
    """`measure` or `trace`, up to the command that it runs."""
    way = job.specification["recording"]
    options = {k: v for k, v in measurement.items() if way == "trace" or k not in COUNTER_OPTIONS}
    options |= {name: job.specification[name] for name in PowerLimits.__struct_fields__}
    return [*SOLVEMETER, way, "-o", str(output), f"--nodes={job.nodes}", *_as_flags(options), "--"]


def _as_flags(values: dict[str, Any]) -> list[str]:
    """The dimensions, and whatever else is not at its default."""
    flags = []
    for name, value in values.items():
        declared = declarations(RunConfig).get(name) or declarations(PowerLimits)[name]
        if value is None or (value == declared.default and not declared.dimension):
            continue
        if declared.flag and declared.flag.is_repeated:
            flags += [f"{declared.flags[0]}={each}" for each in value]
            continue
        if value is True:
            flags.append(declared.flags[0])
            continue
        if isinstance(value, tuple):
            value = ("x" if name == "grid" else ",").join(map(str, value)) or "none"
        flags.append(f"{declared.flags[0]}={value}")
    return flags
