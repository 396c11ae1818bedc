"""Writing the batch script of a campaign's job.

Of the text in the campaign file, only the `setup` lines run as shell code. All else is quoted.
"""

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
from solvemeter.harness.launch.openmpi import EXPORT_VARIABLE
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.records.configuration import (
    COUNTER_OPTIONS,
    ENVIRONMENT_PREFIX,
    PARAMETER_PREFIX,
    PowerLimits,
    RunConfig,
)
from solvemeter.harness.records.settings import declarations


def job_script(job: Job, settings: Settings, attempt: Attempt) -> str:
    """Return the bash script that runs one attempt of a job, with the scheduler's directives.

    The script writes the attempt's marker files, and refuses to run a second time. If the job
    succeeds, the script deletes its checkpoints.
    """
    label, folder = attempt.label, attempt.folder
    site, scheduler = settings.site, SCHEDULERS[settings.site.scheduler]
    directives = scheduler.directives(label, job.nodes, site)
    if megahertz := job.specification["cpu_frequency_mhz"]:
        directives += [line.format(round(megahertz * 1000)) for line in scheduler.SET_KILOHERTZ]
    directives += site.directives
    directives += scheduler.SURVIVE_LOST_NODE if job.run.checkpoint_dir else ()
    launcher = os.environ.get("SOLVEMETER_MPIEXEC")
    campaign_folder = shlex.quote(str(settings.home))
    commands = [*_env_prefix(job), *_job_commands(job, settings, attempt)]
    lines = [
        "#!/bin/bash",
        *(f"{scheduler.PREFIX} {line}" for line in directives),
        f"solvemeter_folder={shlex.quote(str(folder))}",
        'cd "$solvemeter_folder" || exit 2',
        "# If the scheduler starts this job again, it is out of turn and must not run.",
        f"if [ -e {STARTED} ]; then touch {REQUEUED}; exit 1; fi",
        f'echo "{scheduler.ID_VARIABLE}" > {STARTED}',
        f"""trap 'echo $? > "$solvemeter_folder/{ENDED}"' EXIT""",
        "# Record a scheduler's signal in the exit code, even if the command exits with 0.",
        "trap 'exit 143' TERM INT HUP QUIT USR1 USR2 XCPU",
        *([f"export SOLVEMETER_MPIEXEC={shlex.quote(launcher)}"] if launcher else []),
        *site.setup,
        f"cd {campaign_folder} || exit 2" if job.command else 'cd "$solvemeter_folder" || exit 2',
        " \\\n  ".join(map(shlex.join, commands)),
    ]
    if job.run.checkpoint_dir:
        folders = shlex.quote(str(attempt.checkpoints(job.run.checkpoint_dir)).removesuffix("1"))
        lines[-1] += f" &&\n  rm -rf -- {folders}[0-9]*"
    return "\n".join(lines) + "\n"


def _env_prefix(job: Job) -> list[list[str]]:
    """Return a list with the `env` command that sets the job's variables, or [] if it has none.

    A variable whose value is None is unset. A user's command also gets the thread-count variables.
    """
    variables = job.settings_named(ENVIRONMENT_PREFIX)
    if job.command:
        variables |= dict.fromkeys(THREAD_VARIABLES, job.run.threads)
    removed = [f"-u{name}" for name, value in variables.items() if value is None]
    assigned = [f"{name}={value}" for name, value in variables.items() if value is not None]
    return (
        [["env", *removed, *assigned, f"{EXPORT_VARIABLE}={' '.join(variables)}"]]
        if variables
        else []
    )


def _job_commands(job: Job, settings: Settings, attempt: Attempt) -> list[list[str]]:
    """Return the nested commands that measure and run a job, with the outermost first.

    Each command runs the next. The ranks are placed by `run` or `launch` when the job starts, since
    only then are its hosts known.
    """
    site, measurement, folder = settings.site, asdict(settings.measurement), attempt.folder
    placing = {"placement": job.placement, "nodes": job.nodes}
    placing |= {
        name: getattr(site, name) for name in ("cores_per_node", "launcher", "launcher_options")
    }
    launch = [*SOLVEMETER, "launch", f"--ranks={job.ranks}"]
    launch += [*_as_flags(placing | {"threads": job.run.threads}), "--"]
    if job.command:
        values = {name: job.specification[name] for name in user_command.SETTINGS}
        values |= job.settings_named(PARAMETER_PREFIX) | {
            "folder": folder,
            "output": folder / SESSION,
        }
        words = user_command.words_of(job.command, values, launch)
        return [_recording_prefix(job, measurement, folder / RESULT), words]

    # The program has the same output as `measure`, so it records into the spool of `measure`.
    sampling = _recording_prefix(job, measurement, Path(RESULT))
    del measurement["idle_seconds"]
    if job.kernel:
        flags = _as_flags({"size": job.run.size} | measurement)
        return [sampling, launch, [*SOLVEMETER, "kernel", job.kernel, *flags, "-o", RESULT]]
    run = asdict(job.run) | measurement | placing
    if job.run.checkpoint_dir:
        run["checkpoint_dir"] = str(attempt.checkpoints(job.run.checkpoint_dir))
        run["resume"] = attempt.number > 1
    return [sampling, [*SOLVEMETER, "run", *_as_flags(run), "-o", RESULT]]


def _recording_prefix(job: Job, measurement: dict[str, Any], output: Path) -> list[str]:
    """Return the `solvemeter measure` or `trace` command line that precedes a job's program."""
    subcommand = job.specification["recording"]
    options = {
        k: v for k, v in measurement.items() if subcommand == "trace" or k not in COUNTER_OPTIONS
    }
    options |= {name: job.specification[name] for name in PowerLimits.__struct_fields__}
    return [
        *SOLVEMETER,
        subcommand,
        "-o",
        str(output),
        f"--nodes={job.nodes}",
        *_as_flags(options),
        "--",
    ]


def _as_flags(values: dict[str, Any]) -> list[str]:
    """Convert settings, by field name, to options of solvemeter's command line.

    None is omitted. So is a default value, unless the setting is a campaign dimension.
    """
    flags = []
    for name, value in values.items():
        declared = declarations(RunConfig)[name]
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
