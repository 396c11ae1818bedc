"""The scheduler hooks of energy accounting, with a site's paths and settings filled in.

hook.sh.in is the script that all schedulers run. For PBS, pbs_hook.py.in wraps it.
"""

import os
import shlex
import shutil
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from solvemeter.errors import InputError
from solvemeter.harness.accounting.schedulers import VARIABLES
from solvemeter.harness.accounting.service import ServiceSettings
from solvemeter.harness.launch.processes import PYTHON
from solvemeter.harness.meters import redfish

STATE_DIRECTORY = Path("/run/solvemeter")
#: The PBS hook sets these resources, each with the prefix `solvemeter_`.
PBS_RESOURCES = (
    *("energy", "cpu_energy", "memory_energy", *(f"gpu{index}_energy" for index in range(8))),
    *("complete_nodes", "shared_nodes", "component_only_nodes", "cpu_nodes", "memory_nodes"),
)
_PATIENCE_SECONDS = 4
_SYSTEM_PATH = "/usr/sbin", "/usr/bin", "/sbin", "/bin"
# The service gets these paths as they are when the hook is printed, and no others.
_KEPT_VARIABLES = "SOLVEMETER_SYSFS", redfish.SETTINGS_VARIABLE, "LSF_ENVDIR"

_INSTRUCTIONS = {
    "slurm": """\
# This is solvemeter's energy accounting hook for Slurm. To install it, make it an executable file
# of root's on every node, and add to slurm.conf:
#
#     Prolog=THIS_FILE
#     Epilog=THIS_FILE
#     PrologFlags=Alloc""",
    "lsf": """\
# This is solvemeter's energy accounting hook for LSF. To install it, make it an executable file of
# root's on every host, set LSB_PRE_POST_EXEC_USER=root in lsf.sudoers, and add to each queue:
#
#     HOST_PRE_EXEC = THIS_FILE begin
#     HOST_POST_EXEC = THIS_FILE end""",
    "pbs": "# The arguments are begin, end or list, and whether to print the job's share.",
}


class _Template(Template):
    delimiter = "@"  # The shell needs the dollar sign.


def hook_text(settings: ServiceSettings, state: Path) -> str:
    """Return the hook for a scheduler, which keeps each node's state below `state`."""
    scheduler = settings.scheduler
    is_slurm, is_pbs = scheduler == "slurm", scheduler == "pbs"
    kept = (f"{n}={Path(os.environ[n]).absolute()}" for n in _KEPT_VARIABLES if os.environ.get(n))
    # With -I, Python ignores the packages of a user's home directory.
    command = [*kept, PYTHON[0], "-I", "-m", "solvemeter", "accounting", "serve"]
    path = list(_SYSTEM_PATH)
    if found := shutil.which("squeue" if is_slurm else "bjobs"):
        path += {str(Path(found).absolute().parent)} - set(path)
    for program in shlex.split(settings.options.meter_command or "")[:1]:
        if not (
            Path(program).is_absolute()
            or ("/" not in program and shutil.which(program, path=":".join(path)))
        ):
            raise InputError(f"the hook would not find the meter {program}; give its absolute path")
    script = _fill(
        "hook.sh.in",
        instructions=_INSTRUCTIONS[scheduler],
        patience=str(_PATIENCE_SECONDS),
        path=shlex.quote(":".join(path)),
        moment='"$SLURM_SCRIPT_CONTEXT"' if is_slurm else '"$1"',
        node={"slurm": "${SLURMD_NODENAME:-$host}", "pbs": "$NODE", "lsf": "$host"}[scheduler],
        state=shlex.quote(str(state)),
        wants_reply="$2" if is_pbs else "",
        variables=VARIABLES[scheduler],
        service=shlex.join([*command, msgspec.json.encode(settings).decode()]),
    )
    if not is_pbs:
        return script
    lines = "".join(f"    {line!a}\n" for line in script.splitlines(keepends=True))
    return _fill("pbs_hook.py.in", script=f"(\n{lines})", resources=" ".join(PBS_RESOURCES))


def _fill(template: str, **values: str) -> str:
    return _Template(files(__package__).joinpath(template).read_text()).substitute(values)
