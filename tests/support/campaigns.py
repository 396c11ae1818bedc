"""Campaign files, and stand-ins for the commands of PBS and LSF."""

import os
import sys
from pathlib import Path

from solvemeter import load

from support.commands import solvemeter, write_program

AWKWARD = 'it\'s a "$(touch pwned)" `touch pwned`'

# The first call of a submit command is refused. The queue runs one job each time that it is asked.
_STAND_IN = r"""
import json, os, re, subprocess, sys
from pathlib import Path

name, words, store = Path(sys.argv[0]).name, sys.argv[1:], Path(sys.argv[0]).with_name("queue.json")
if not store.exists():
    store.write_text("[]")
    sys.exit("the queue is full")
jobs = json.loads(store.read_text())
waiting = [job for job in jobs if job["waits"]]

def run(job):
    ids = {"PBS_JOBID": job["id"], "LSB_JOBID": job["id"]}
    with Path(job["cwd"], "output.log").open("w") as log:
        command = ["bash", "-c", job["script"]]
        subprocess.run(command, cwd="/", env=os.environ | ids, stdout=log, stderr=log)
        print(f"Subject: Job {job['id']}: <x> Done\nSuccessfully completed.", file=log)
        print("    Job Energy Consumption :    0.001 kWh", file=log)
    job["waits"] = False

if name in ("qsub", "bsub"):
    script = sys.stdin.read() if name == "bsub" else Path(words[-1]).read_text()
    number = str(100 + len(jobs)) + ".server" * (name == "qsub")
    label = re.search(r"-[NJ] (\S+)", script)[1]
    job = {"id": number, "label": label, "words": words, "script": script, "cwd": os.getcwd()}
    jobs.append(job | {"waits": True, "ahead": len(waiting)})
    if waiting and (fate := os.environ.get("AWAITED_JOB_IS_FORGOTTEN")):
        run(waiting[-1])
        jobs[-1]["waits"] = False
        if fate == "refused":
            store.write_text(json.dumps(jobs[:-1]))
            sys.exit("qsub: Unknown Job Id")
    if len(jobs) != int(os.environ.get("ANSWER_LOST_FOR", 0)):
        print(number if name == "qsub" else f"Job <{number}> is submitted to default queue <q>.")
elif name in ("qdel", "bkill"):
    for job in waiting:
        if job["id"] in words or any(f"depend=afterany:{each}" in job["words"] for each in words):
            job["waits"] = False
            words.append(job["id"])
elif name == "qselect":
    print(*(job["id"] for job in waiting if job["label"] == words[-1]))
elif "-x" in words:
    for job in jobs:
        print(f"Job Id: {job['id']}\n    job_state = F\n    resources_used.energy = 0.001\n")
else:
    if waiting and not os.environ.get("QUEUE_IS_HELD"):
        run(waiting.pop(0))
    for job in waiting:
        form = "{id} PEND {label}" if name == "bjobs" else "Job Id: {id}\n    job_state = Q\n"
        print(form.format(**job))
store.write_text(json.dumps(jobs))
"""


def install_stand_ins(folder):
    for name in ("qsub", "qstat", "qselect", "qdel", "bsub", "bjobs", "bkill"):
        write_program(folder / name, f"#!{sys.executable}\n{_STAND_IN}")
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def write_campaign(dimensions, site="", folder="."):
    path = Path(folder, "sweep.toml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"[dimensions]\n{dimensions}\n[site]\n{site}\n")
    return path


def collected(path, **options):
    solvemeter("campaign collect -o all.h5 --force", path, **options)
    return load("all.h5").tables


def assert_one_after_another(jobs):
    assert (jobs["start_unix_seconds"][1:] >= jobs["end_unix_seconds"][:-1]).all()
