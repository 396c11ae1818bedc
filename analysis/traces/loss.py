"""The record of one cause of lost time in a run."""

from msgspec import Struct

from solvemeter.analysis.traces.places import Place


class Loss(Struct, frozen=True, kw_only=True):
    """Time that a run lost for one reason, at one place in its program.

    `kind` is a key such as "late_sender", and `description` is a sentence for the reader. `seconds`
    is the lost time divided among all of the run's ranks and threads, and so the elapsed time that
    removing the loss would save if the work then spread evenly. `energy_joules` is that time's
    share of the run's energy. `place` is the code to blame, and `ranks` are the ranks on which it
    caused the most loss.
    """

    kind: str
    description: str
    seconds: float
    energy_joules: float | None = None
    place: Place = Place()
    ranks: tuple[int, ...] = ()
