"""The text in which the accounting collector puts a job's energy into Slurm's comments.

An example is `solvemeter(joules=9120 cpu=6004 memory=811 scope=node share=cores partial)`. The
text is in lower case because sacctmgr would make it so.
"""

import re
from collections.abc import Mapping

from solvemeter.analysis.jobs.schema import Row

PREFIX = "solvemeter("
#: The columns of sacct that may have the text. The job's owner can change only the second.
COLUMNS = "admincomment", "comment"
#: The flag of an energy that comes from a text that the job's owner could have changed.
EDITABLE = "energy-editable"

_COMPONENT = r"cpu|memory|gpu\d+"
_TEXT = re.compile(
    rf"{re.escape(PREFIX)}joules=(?P<energy>\d+)(?P<components>(?: (?:{_COMPONENT})=\d+)*)"
    r" scope=(?P<scope>node|components)(?: share=(?P<share>[a-z+-]+))?(?P<partial> partial)?\)"
)


def comment_for(job: Row) -> str:
    """Return the comment for a row of the job table that has an energy.

    >>> comment_for({"energy_joules": 9.6, "cpu_energy_joules": 7, "energy_scope": "node"})
    'solvemeter(joules=10 cpu=7 scope=node partial)'
    """
    words = [f"joules={job['energy_joules']:.0f}"]
    for column, joules in sorted(job.items()):
        if joules is not None and (part := re.fullmatch(rf"({_COMPONENT})_energy_joules", column)):
            words.append(f"{part[1]}={joules:.0f}")
    words.append(f"scope={job['energy_scope']}")
    words += [f"share={job['energy_share']}"] if job.get("energy_share") else []
    words += [] if job.get("energy_complete") else ["partial"]
    return f"{PREFIX}{' '.join(words)})"


def read_energy(fields: Mapping[str, str]) -> Row:
    """Return the energy columns that the comments of an sacct record give, if they give any."""
    for column in COLUMNS:
        if match := _TEXT.match(fields.get(column, "").lower()):
            components = re.findall(r"(\w+)=(\d+)", match["components"])
            return {
                "energy_joules": float(match["energy"]),
                **{f"{part}_energy_joules": float(joules) for part, joules in components},
                "energy_complete": not match["partial"],
                "energy_scope": match["scope"],
                "energy_share": match["share"],
                "node_shared": bool(match["share"]),
                "flags": EDITABLE if column == "comment" else None,
            }
    return {}


def is_cut_short(fields: Mapping[str, str]) -> bool:
    """Return whether an sacct record has only the start of a comment with its energy."""
    texts = (fields.get(column, "").lower() for column in COLUMNS)
    return not read_energy(fields) and any(text.startswith(PREFIX[:9]) for text in texts)
