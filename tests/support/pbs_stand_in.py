"""A stand-in for the MoMs of OpenPBS, as far as a hook sees them, written from OpenPBS's source.

- `accept` and `reject` raise SystemExit, and any other exception rejects the job (_svr_types.py).
- A resource that the server does not define cannot be set (_base_types.py).
- Only what the epilogue hook sets reaches the server. A number is summed over the job's nodes if
  the first node has set it (`encode_used` in mom_updates_bundle.c).
"""

import re
import sys
from types import SimpleNamespace
from unittest import mock

BEGIN, EPILOGUE, END, ABORT, PERIODIC = range(5)


class _Resources(dict):
    def __init__(self, defined):
        self.defined = defined

    def __setitem__(self, name, value):
        if name not in self.defined or type(value) is not int:
            raise ValueError(f"resource attribute '{name}' not found, or not a long")
        super().__setitem__(name, value)


class Mom:
    """The MoM of one node, with a hook and the resources that its instructions create."""

    def __init__(self, node, hook_text):
        self.node, self.hook, self.log = node, compile(hook_text, "hook", "exec"), []
        names = re.search(r"for name in (.*); do", hook_text)[1].split()
        self.defined = {f"solvemeter_{name}" for name in names}

    def run_hook(self, kind, job_list=(), **attributes):
        """Run the hook, and return what it has put into resources_used."""
        unset = dict.fromkeys(["Account_Name", "project", "Exit_status", "Job_Name", "queue"])
        job = SimpleNamespace(**unset | attributes, resources_used=_Resources(self.defined))
        job.in_ms_mom = lambda: job.exec_host2.startswith(f"{self.node}.")
        event = SimpleNamespace(type=kind, job=job, accept=lambda: sys.exit("accepted"))
        event.job_list = dict.fromkeys(job_list)
        pbs = SimpleNamespace(
            EXECJOB_BEGIN=BEGIN, EXECJOB_EPILOGUE=EPILOGUE, EXECHOST_PERIODIC=PERIODIC
        )
        pbs.event, pbs.get_local_nodename, pbs.LOG_WARNING = lambda: event, lambda: self.node, 2
        pbs.logmsg = lambda _, text: self.log.append(text)
        try:
            with mock.patch.dict(sys.modules, pbs=pbs):
                exec(self.hook, {})
        except SystemExit as exit:
            assert exit.code == "accepted"
        return dict(job.resources_used) if kind == EPILOGUE else {}


def qstat_text(job_id, exec_host, used_by_node):
    """What `qstat -xf` prints for a job whose nodes, the first one first, have set these values."""
    sums = {name: sum(used.get(name, 0) for used in used_by_node) for name in used_by_node[0]}
    lines = [f"Job Id: {job_id}", "job_state = F", "Exit_status = 0", f"exec_host = {exec_host}"]
    return "\n    ".join(lines + [f"resources_used.{n} = {v}" for n, v in sums.items()]) + "\n"
