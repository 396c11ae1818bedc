"""Observers for the tests of solvers."""

import numpy as np

from solvemeter import Observer, SimulatedLoss
from solvemeter.solvers.resilience.checksums import Checksums


class RecordingObserver(Observer):
    """Keeps the phases and notes, and loses `victims` after `step` steps."""

    def __init__(self, victims=(), step=2):
        self.victims, self.step, self.phases, self.notes = victims, step, [], []

    def enter_phase(self, name):
        self.phases.append(name)

    def note(self, text):
        self.notes.append(text)

    def reach_step(self, step, steps):
        if self.victims and step == self.step:
            victims, self.victims = self.victims, ()
            raise SimulatedLoss(victims)


def spoil_recoveries(monkeypatch):
    """Make every recovery by checksums leave errors of 10⁻¹⁰, as a bad set of losses can."""
    recover = Checksums.recover

    def recover_with_amplified_errors(self, grid, lost):
        recover(self, grid, lost)
        local = self.matrix.local
        local *= 1 + 1e-10 * np.random.default_rng(0).normal(size=local.shape)

    monkeypatch.setattr(Checksums, "recover", recover_with_amplified_errors)
