"""Observers for the tests of solvers."""

from solvemeter import Observer, SimulatedLoss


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
