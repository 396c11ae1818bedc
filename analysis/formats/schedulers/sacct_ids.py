"""Telling jobs from their steps in `sacct`'s output, also where it has cut their ids short.

Without -P, sacct cuts an id to 12 characters and ends it with a plus. `20417733_10+` may then be a
step of the task 20417733_10, a step of 20417733_100, or the task 20417733_1000 itself.
"""

import re
from collections import Counter
from collections.abc import Hashable

from solvemeter.analysis.formats.schedulers.sacct_text import Fields

_STEP = re.compile(r"[^.\[]*\.")
#: sacct leaves these columns blank on the line of a step.
_COLUMNS_OF_JOBS = ("partition", "user", "uid", "timelimit", "timelimitraw")
_NAMES_OF_STEPS = ("batch", "extern", "interactive", "interacti+")
_REMEDY = "sacct -P cuts nothing short"


class JobIds:
    """Gives each record of one import its job's id. The records must come in sacct's order."""

    def __init__(self) -> None:
        self._dump: Hashable = None
        self._previous_job = ""
        self._cut_in_this_dump = Counter[str]()
        self._cut_in_earlier_dumps = set[str]()

    def of(self, fields: Fields, dump: Hashable) -> str | None:
        """Return the id of a job's record, or None for a step. `dump` names one call of sacct.

        Jobs whose ids are cut to the same text are kept apart as `ID+`, `ID+#2` and so on.
        Raises ValueError if the record cannot be told from another.
        """
        if dump != self._dump:
            self._dump, self._previous_job = dump, ""
            self._cut_in_earlier_dumps.update(self._cut_in_this_dump)
            self._cut_in_this_dump.clear()
        job_id = fields.get("jobid") or fields.get("jobidraw", "")
        if job_id.endswith("+") and not _STEP.match(job_id):
            job_id = fields.get("jobidraw") or job_id
        is_cut = job_id.endswith("+")
        if _STEP.match(job_id) or (is_cut and self._is_cut_step(job_id, fields)):
            return None
        if not job_id[:1].isdigit():
            raise ValueError(f"{job_id!r} is not a job id")
        self._previous_job = job_id
        return self._numbered(job_id) if is_cut else job_id

    def _is_cut_step(self, cut_id: str, fields: Fields) -> bool:
        if "[" in cut_id:  # These are an array's waiting tasks, which have no steps.
            return False
        if values_of_jobs := [fields[name] for name in _COLUMNS_OF_JOBS if name in fields]:
            return not any(values_of_jobs)
        if fields.get("jobname") in _NAMES_OF_STEPS:
            return True
        if self._previous_job == cut_id:
            raise ValueError(f"{cut_id!r} is cut short, and may be a job or a step; {_REMEDY}")
        # sacct prints a job's steps directly below the job.
        return self._previous_job.startswith(cut_id.removesuffix("+"))

    def _numbered(self, cut_id: str) -> str:
        # Waiting tasks have used nothing, so it does no harm to take them for the same ones.
        if cut_id in self._cut_in_earlier_dumps and "[" not in cut_id:
            raise ValueError(
                f"{cut_id!r} is cut short, so its job cannot be matched with those of an earlier "
                f"dump; {_REMEDY}"
            )
        self._cut_in_this_dump[cut_id] += 1
        place = self._cut_in_this_dump[cut_id]
        return cut_id if place == 1 else f"{cut_id}#{place}"
