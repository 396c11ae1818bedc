"""What version 0.1.0 promised. The fixtures here were written by it, and are never rewritten."""

import hashlib
import inspect
import json
from pathlib import Path

import click
import pytest

import solvemeter
from solvemeter.benchmarks.cli.main import solvemeter as command_line

from support.campaigns import write_campaign
from support.commands import FIXTURES, ROOT, result_of, strict_json
from support.commands import solvemeter as run_command

RELEASED = json.loads((FIXTURES / "interface-0.1.0.json").read_text())
EVERY_DIMENSION = """solver = ["lu", "ime"]
size = 900
compute_ranks = [4, 6]
nodes = ["fewest", 3]
precision = ["single", "double"]
tolerance = [0, 2]
faults = [0, 1, "tolerance"]
placement = ["fill", "span"]
condition = ["random", 1000]
block = ["auto", 32]
checkpoint_every = ["auto", 4]
repetitions = 2"""


@pytest.mark.parametrize("name", RELEASED["job_names"])
def test_jobs_keep_their_names_so_a_campaign_repeats_none(name):
    path = ROOT / "benchmarks/campaigns" / name
    if name == "every dimension":
        path = write_campaign(EVERY_DIMENSION, "scheduler = 'slurm'\ncores_per_node = 4")
    names = [job["name"] for job in result_of("campaign plan", path)]
    digest = hashlib.sha256(" ".join(names).encode()).hexdigest()
    assert [len(names), names[-1], digest] == RELEASED["job_names"][name]


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_every_flag_is_still_there(name):
    command = command_line
    for word in name.split():
        command = command.get_command(click.Context(command), word)
    flags = {flag: option.multiple for option in command.params for flag in option.opts}
    assert flags.items() >= RELEASED["flags"][name].items()


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_every_public_name_takes_its_arguments_in_their_order(name):
    thing, expected = getattr(solvemeter, name), RELEASED["parameters"][name]
    parameters = list(inspect.signature(thing).parameters) if expected else []
    assert parameters[: len(expected)] == expected


@pytest.mark.parametrize("line", RELEASED["json_keys"])
@pytest.mark.slow
def test_every_json_key_is_still_there(line):
    Path("sweep.toml").write_text("[dimensions]\nsize = 9\n")
    document = strict_json(run_command(line.format(fixtures=FIXTURES)).stdout)
    document = document[0] if isinstance(document, list) else document
    assert set(document) >= set(RELEASED["json_keys"][line])


def test_a_traced_programs_file_opens_whole():
    shown = result_of("show", FIXTURES / "traced-v1.h5")
    assert (shown["ranks"], shown["program"]) == (2, ["./imbalance", "0.002", "poll"])
    assert shown["mpi_calls"]["MPI_Iallreduce"]["bytes"] == 16000
    assert shown["mpi_calls"]["MPI_Test"]["calls"] == 399850
