"""What LU and IMe derive from."""

from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.methods.factorisation import Elimination
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System


class PanelMethod(Elimination):
    def solve(self, system: System, team: Team, observer: Observer, verified: bool) -> Solution:
        return Driver(self, system, team, observer).solve(verified=verified)
