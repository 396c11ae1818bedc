"""A helper for the soak test in kills.py, which kills a run's ranks from outside."""

import random
import threading
import time
from contextlib import suppress

import psutil

from solvemeter.benchmarks.run.reporting import Reporter

_POLL_SECONDS = 0.05


class Killer(Reporter, threading.Thread):
    """A thread that follows a run's progress, and kills random ranks with SIGKILL.

    Once the run reaches `moment`, the thread waits for each of `delays_seconds` in turn, and kills
    one rank after each. It finds the ranks by `folder`, a path in their command lines, so it must
    see their process ids, as it does on the mock cluster. `began` has the Unix time at which each
    moment first came, and `killed_at` that of each kill.
    """

    def __init__(
        self, folder: str, moment: str, delays_seconds: list[float], draw: random.Random
    ) -> None:
        threading.Thread.__init__(self, daemon=True)
        self._folder = folder
        self._moment, self._delays_seconds, self._draw = moment, delays_seconds, draw
        self._is_due, self.is_over = threading.Event(), threading.Event()
        self.began, self.killed_at = dict[str, float](), list[float]()
        self._ranks: list[psutil.Process] = []

    def progress(self, phase: str, fraction: float) -> None:
        moment = "substitution" if (phase, fraction) == ("solve", 1) else phase
        self.began.setdefault(moment, time.time())
        if moment == self._moment:
            self._is_due.set()

    def finish(self, output: object) -> None:
        self.began["end"] = time.time()

    def run(self) -> None:
        while not (self._ranks or self.is_over.wait(_POLL_SECONDS)):
            self._find_ranks()
        self.progress("start", 0)
        while not (self._is_due.wait(4 * _POLL_SECONDS) or self.is_over.is_set()):
            if len(self.began) == 1:
                self._find_ranks()
        for seconds in self._delays_seconds:
            if self.is_over.wait(seconds):
                return
            if self._moment == "start":
                self._find_ranks()
            self._kill_one()

    def _find_ranks(self) -> None:
        commands = ((each, each.info["cmdline"]) for each in psutil.process_iter(["cmdline"]))
        self._ranks = [
            process
            for process, words in commands
            if words and words[3:5] == ["solvemeter", "rank"] and self._folder in words[-1]
        ]

    def _kill_one(self) -> None:
        with suppress(psutil.Error, ValueError):
            self._ranks.pop(self._draw.randrange(len(self._ranks))).kill()
            self.killed_at.append(time.time())
