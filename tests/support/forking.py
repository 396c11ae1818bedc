"""The command in a process of its own, forked from one that has imported most of the package."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_COMMANDS = """advise campaign diff export history import_ predict predict_ipc predict_jobs report
    run show table trace train"""
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("filelock", "matplotlib.figure", "rich.progress", "sklearn.ensemble", "xgboost"),
        *(f"solvemeter.benchmarks.cli.commands.{name}" for name in _COMMANDS.split()),
    ]
)


def _become_solvemeter(words, environment, folder, streams):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(Path(streams, name), os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["solvemeter", *words]
    from solvemeter.benchmarks.cli.main import main

    main()


def forked_solvemeter(*command, env=None, timeout=120):
    words = [str(word) for word in command]
    with tempfile.TemporaryDirectory() as streams:
        arguments = words, os.environ | (env or {}), Path.cwd(), streams
        process = _CONTEXT.Process(target=_become_solvemeter, args=arguments)
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(words, timeout)
        stdout, stderr = (Path(streams, name).read_text() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(words, process.exitcode, stdout, stderr)
