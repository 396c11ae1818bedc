"""The records of energy accounting: a job, and its share of one node's energy."""

from msgspec import Struct


class Job(Struct, kw_only=True, omit_defaults=True):
    """A job as its scheduler describes it to one node. What the scheduler did not say is None.

    `nodes` counts all of the job's nodes, whereas `cores` and `gpus` are those on this node.
    `array_task` is the id under which Slurm shows a task of an array or a part of a heterogeneous
    job, such as 7_3 or 7+1.
    """

    scheduler: str
    job_id: str | None = None
    array_task: str | None = None
    name: str | None = None
    user: str | None = None
    account: str | None = None
    queue: str | None = None
    cluster: str | None = None
    nodes: int | None = None
    cores: float | None = None
    gpus: tuple[str, ...] = ()
    status: str | None = None
    exit_code: int | None = None


class Share(Job, kw_only=True):
    """The energy that one job has used on one node, for as long as one service has sampled it.

    A share without a `job_id` is the node's idle rest, which is the energy of the time without any
    job. `node_energy_joules` is all that the node used between the share's start and end.

    `began_unix_seconds` is when the job began on the node, which is before `start_unix_seconds` if
    the service started late. `hook_call` identifies that beginning, in every service that samples
    the job. `state` is "running", "ended", "cut" if the sampling stopped before the job did, or
    "lost" if the job left without its last hook. `energy_share` names the rules by which the energy
    was split with other jobs, and is None if the job had the node to itself.
    """

    node: str
    began_unix_seconds: float
    start_unix_seconds: float
    end_unix_seconds: float
    state: str
    hook_call: str | None = None
    has_gaps: bool = False
    energy_joules: float | None = None
    node_energy_joules: float | None = None
    component_joules: dict[str, float] = {}
    energy_source: str | None = None
    energy_scope: str | None = None
    energy_share: str | None = None
    cpu_seconds: float | None = None
