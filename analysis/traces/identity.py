"""What a run was: its program, its problem, the cores that it had, and its conditions."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from solvemeter.flops import nominal_flops
from solvemeter.harness.launch.reach import is_launcher
from solvemeter.harness.records import configuration as configs
from solvemeter.harness.records.configuration import ENVIRONMENT_PREFIX, PARAMETER_PREFIX
from solvemeter.harness.records.result import TracedResult
from solvemeter.harness.records.settings import declarations
from solvemeter.harness.storage.run_file import RunFile

#: The file beside the result of a campaign's job that has the job's settings.
JOB_SETTINGS = "job.json"
_JOB_RESULTS = ("run.h5", "session.h5")
_SOLVE_SETTINGS = [
    *("matrix", "rhs", "faults", "flips"),
    *(name for name, d in declarations(configs.RunConfig).items() if d.dimension),
]
_SOLVE_FACTS = "nrhs precision tolerance gemm solver_hash restarts resumed_from_step"
_MAX_SHOWN_CHARACTERS = 40


class Identity(Struct, frozen=True, kw_only=True):
    """The facts that decide which runs may be pooled, and which may be compared.

    `problem` is a solve's size, or another program's arguments and parameters. `settings` has a
    solve's other settings. `conditions` has one line for each fact such as the CPU, the MPI or a
    variable that a campaign set. `ranks` leaves out a solve's spares, and `threads` is None if the
    file does not record it. Only a solve has `flops`, the operations that define its rate.
    """

    program: str = ""
    problem: str = ""
    settings: str = ""
    conditions: str = ""
    ranks: int = 0
    threads: int | None = None
    nodes: int = 0
    grid: str = ""
    flops: float | None = None

    @property
    def cores(self) -> int:
        return self.ranks * (self.threads or 1)

    @property
    def layout(self) -> tuple[int, int, int, int, str]:
        """The run's resources, in a form that sorts from the fewest cores to the most."""
        return self.cores, self.threads or 0, self.ranks, self.nodes, self.grid

    def resources(self, with_threads: bool) -> str:
        """Describe the run's ranks, and its threads if asked, as in "4 ranks x 2 threads"."""
        ranks = f"{self.ranks} rank{'s' * (self.ranks != 1)}"
        threads = f"{self.threads or '?'} thread{'s' * (self.threads != 1)}"
        return f"{ranks} x {threads}" if with_threads else ranks

    def differing_arguments(self, peers: Sequence["Identity"]) -> str:
        """Return the arguments that differ from a peer's, with their options, or a solve's size."""
        words, others = self.problem.split(), {tuple(each.problem.split()) for each in peers}
        shown = set()
        for place, word in enumerate(words):
            if self.flops or any(other[place : place + 1] != (word,) for other in others):
                is_value = place and words[place - 1].startswith("-") and "=" not in word
                shown |= {place - 1, place} if is_value else {place}
        text = " ".join(words[place] for place in sorted(shown))
        return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"…{text[-_MAX_SHOWN_CHARACTERS:]}"


def identify(path: Path, run: RunFile) -> Identity:
    """Return the identity of the run in a file, with its job's settings if it is a campaign's."""
    result, job = run.result, job_settings(path)
    program, problem = program_and_arguments(run)
    settings, flops, threads = "", None, getattr(result, "threads", None)
    if isinstance(config := run.configuration, configs.RunConfig):
        size, threads = run.solve.size or 0, max(config.threads, threads or 1)
        problem, settings = f"size {size}", _solve_settings(config, run)
        flops = 1e9 * (run.solve.gigaflop or 0) or None
        if not flops and run.solve.rtol is None:
            flops = nominal_flops(size, run.solve.nrhs or 1)
    elif job.get("command"):
        words = [word for word in job["command"].split() if word != "{launch}"] or [""]
        if not getattr(result, "ranks", None):  # The file then names only solvemeter's launcher.
            program = _name_and_arguments(words)[0]
        problem = _problem_of_job(job, words, program)
        threads = max(job.get("threads") or 1, threads or 1)
    elif is_launcher(program):  # Only its ranks could tell which of these words is the program.
        program, problem = f"{program} {problem}"[: 2 * _MAX_SHOWN_CHARACTERS], ""
    elif run.kind == "trace":
        threads = threads or 1  # Each thread of an imported trace counts as a rank.
    if parameters := getattr(config, "parameters", None):
        problem = f"{problem} {shlex.join(f'{k}={v}' for k, v in parameters.items())}".strip()

    conditions = {name: getattr(result, name) for name in configs.PowerLimits.__struct_fields__}
    conditions |= {n: getattr(run.provenance, n) for n in ("cpu", "mpi", "blas", "blas_kernel")}
    if run.provenance.blas_threads not in (1, threads):
        conditions["blas_threads"] = run.provenance.blas_threads
    conditions |= {"placement": job.get("placement")}
    lines = [f"{name} {value}" for name, value in conditions.items() if value is not None]
    lines += _assignments(job, ENVIRONMENT_PREFIX)
    return Identity(
        program=program,
        problem=problem,
        settings=settings,
        conditions="\n".join(lines),
        ranks=getattr(result, "compute_ranks", None)
        or getattr(result, "ranks", None)
        or job.get("compute_ranks", 0),
        threads=threads,
        nodes=len(run.provenance.hosts),
        grid=getattr(result, "grid", None) or "",
        flops=flops,
    )


def job_settings(path: Path) -> dict[str, Any]:
    """Return the settings of the campaign's job whose result is at `path`, or else nothing."""
    if path.name in _JOB_RESULTS:
        with suppress(OSError, ValueError):
            settings = json.loads(path.with_name(JOB_SETTINGS).read_bytes())
            return settings if isinstance(settings, dict) else {}
    return {}


def program_and_arguments(run: RunFile) -> tuple[str, str]:
    """Return the name of a run's program, script or solver, and its arguments as one text.

    Both are empty if the run had no program, as a monitor has none.
    """
    config, result = run.configuration, run.result
    if isinstance(config, configs.ImportedTraceConfig):
        return config.application, ""
    if isinstance(config, configs.RunConfig):
        return config.solver, ""
    of_rank, given = result.program if isinstance(result, TracedResult) else (), asdict(config)
    words = of_rank or given.get("command_without_output") or given.get("command")
    return _name_and_arguments(words) if words else ("", "")


def _name_and_arguments(words: Sequence[str]) -> tuple[str, str]:
    """Split a command into its program's name and its arguments. Python counts as its script."""
    if words[1:] and re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        words = words[next((n for n, word in enumerate(words[1:], 1) if word[:1] != "-"), 0) :]
    return Path(words[0]).name, shlex.join(words[1:])


def run_titles(runs: Sequence[tuple[Path, RunFile]]) -> list[str]:
    """Name each run after its program and ranks, and whatever tells it from that program's others.

    That may be its threads, nodes, arguments or settings. Runs that are alike in all of those get
    their repetition in a campaign, or else their files' names.
    """
    identities = [identify(path, run) for path, run in runs]
    by_program = defaultdict(list)
    for each in identities:
        by_program[each.program].append(each)
    titles = [
        _title(each, by_program[each.program]) or path.name
        for each, (path, _) in zip(identities, runs, strict=True)
    ]
    names = [
        f"repetition {number}" if (number := job_settings(path).get("repetition")) else path.name
        for path, _ in runs
    ]
    counts, pairs = Counter(titles), Counter(zip(titles, names, strict=True))
    return [
        title if counts[title] == 1 else f"{title} ({name if pairs[title, name] == 1 else path})"
        for title, name, (path, _) in zip(titles, names, runs, strict=True)
    ]


def differing_parts(text: str, texts: Sequence[str], separator: str) -> list[str]:
    """Return the parts of a text that some of `texts` lack.

    >>> differing_parts("n 5, block 8", ["n 5, block 8", "n 5, block 4"], ", ")
    ['block 8']
    """
    others = [set(other.split(separator)) for other in set(texts)]
    return [part for part in text.split(separator) if part and any(part not in o for o in others)]


def _title(own: Identity, peers: Sequence[Identity]) -> str:
    """Name a run in a way that sets it apart from `peers`, which are all runs of its program."""
    title = own.program
    if title and own.ranks:
        title += f" on {own.resources(any((each.threads or 1) > 1 for each in peers))}"
    details = [f"{own.nodes} node{'s' * (own.nodes != 1)}"] * (len({e.nodes for e in peers}) > 1)
    if len({each.grid for each in peers if each.ranks == own.ranks}) > 1:
        details.append(f"grid {own.grid}")
    details.append(own.differing_arguments(peers))
    details += differing_parts(own.settings, [each.settings for each in peers], ", ")
    details += differing_parts(own.conditions, [each.conditions for each in peers], "\n")
    return title and ", ".join(filter(None, [title, *details]))


def _solve_settings(config: configs.RunConfig, run: RunFile) -> str:
    """Describe a solve's settings other than its solver, size, grid and threads."""
    settings = {name: getattr(config, name) for name in _SOLVE_SETTINGS}
    del settings["solver"], settings["size"], settings["grid"], settings["threads"]
    settings["checkpoint_dir"] = config.checkpoint_dir and "given"  # Each run has its own.
    settings |= {name: getattr(run.result, name) for name in _SOLVE_FACTS.split()}
    settings |= {"faults": " ".join(config.faults), "flips": " ".join(config.flips)}
    settings["poisson"] = config.poisson and "given"  # The size tells the side.
    return ", ".join(f"{name} {value}" for name, value in settings.items() if value)


def _problem_of_job(job: dict[str, Any], words: Sequence[str], program: str) -> str:
    """Return the arguments of a campaign's command as they were written, and the job's parameters.

    `words` are the command's. Placeholders stay as they are, so that a job's own directory makes it
    no other problem.
    """
    start = next((n for n, word in enumerate(words, 1) if Path(word).name == program), 0)
    size = [f"size={job['size']}"] if job.get("size") else []
    return " ".join([*words[start:], *size, *_assignments(job, PARAMETER_PREFIX)])


def _assignments(job: dict[str, Any], prefix: str) -> list[str]:
    """Return a job's parameters or environment variables, each as NAME=VALUE."""
    own = (name for name in job if name.startswith(prefix) and job[name] is not None)
    return [f"{name.removeprefix(prefix)}={job[name]}" for name in own]
