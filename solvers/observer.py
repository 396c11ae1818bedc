"""All that a solver tells the outside world while it runs."""

from collections.abc import Sequence


class Observer:
    """Called on every rank. Override what you need; the defaults do nothing."""

    def enter_phase(self, name: str) -> None:
        """The work turns to generate, encode, solve, checkpoint, inject, recover or refine."""

    def enter_part(self, name: str, step: int | None = None) -> None:
        """Within a phase, the work turns to a part of that step, counted from 0.

        The parts are panel, swap, triangular solve, update and catch-up; then "other".
        """

    def reach_step(self, step: int, steps: int) -> None:
        """`step` of the `steps` panels are eliminated. May raise `SimulatedLoss`."""

    def reach_middle_of_checkpoint(self) -> None:
        """A periodic checkpoint is partly written. May raise `SimulatedLoss`."""

    def miss_checkpoint(self, step: int, cause: str) -> None:
        """The checkpoint after `step` steps did not reach the disk. The solve goes on."""
        self.note(f"the checkpoint after step {step} was not written: {cause}")

    def begin_catch_up(self, step: int) -> None:
        """IMe starts on the columns that its next steps need, after `step` steps."""

    def reach_middle_of_catch_up(self, number: int) -> None:
        """The catch-up of that number is computed, but not applied. May raise `SimulatedLoss`."""

    def lose_ranks(self, ranks: Sequence[int]) -> None:
        """These ranks were found without their state; recovery comes next."""

    def recover_at(self, step: int) -> None:
        """Every rank holds the state after `step` steps again."""

    def resume_at(self, step: int) -> None:
        """The state after `step` steps was read from disk."""

    def note(self, text: str) -> None:
        """Something that the person running the solve should know."""


class SimulatedLoss(Exception):
    """Raise on every rank at the same point to make `ranks` lose all of their state."""

    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(f"ranks {list(ranks)} are lost")
        self.ranks = tuple(ranks)
