"""The expected time and energy of one strategy, on the nodes that the question describes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.models.advice.costs import Measured
from solvemeter.analysis.models.advice.expectation import Costs, expected_time
from solvemeter.analysis.models.advice.question import Layout
from solvemeter.analysis.models.advice.scaling_laws import between, uncertain_factor

#: A solve that is expected to take longer would never end.
_FOREVER_SECONDS = 1e18
#: The recursion over the steps takes time and memory for each, so longer solves get wider steps.
MOST_STEPS = 2000
#: The standard deviation of a cost's logarithm, for a factor of e in the ranks on a node.
_PLACEMENT_DEVIATION = 0.2
WHOLE_JOB_ENERGY = "energy_joules"
#: The standard deviation of the logarithm of a solve's power, given that of its whole job.
_WHOLE_JOB_DEVIATION = 0.15


@dataclass(frozen=True)
class Pricing:
    """One strategy on the `layout` that was asked about. Its jobs had the `measured_layout`."""

    measured: Measured
    layout: Layout
    measured_layout: Layout
    restart_seconds: float | None

    @property
    def ranks(self) -> int:
        """Count the compute ranks and the spares."""
        _, solver, tolerance = self.measured.strategy
        return self.layout.compute_ranks + self.layout.spare_ranks(solver, tolerance)

    @property
    def placement_distance(self) -> float:
        """Return the logarithm of the factor between the asked and the measured ranks on a node."""
        layouts = self.layout, self.measured_layout
        asked, measured = (min(each.ranks_per_node, self.ranks) for each in layouts)
        return abs(math.log(asked / measured))

    def costs(self, size: int) -> Costs:
        """Return the uncertain costs. Another placement than the measured one widens them."""
        strategy = self.measured.strategy
        ranks_lost = self.layout.ranks_lost(*strategy[1:]) if strategy.is_in_memory else 1
        costs = self.measured.costs(
            size, self.layout.compute_ranks, self.restart_seconds, ranks_lost
        )
        deviation = _PLACEMENT_DEVIATION * math.sqrt(self.placement_distance)
        factor = uncertain_factor("placement", deviation)
        return replace(costs.each(lambda seconds: seconds * factor), restart=costs.restart)

    def expected(
        self, size: int, costs: Costs, mtbf_seconds: np.ndarray, most_steps: int = MOST_STEPS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected seconds with those costs, and the chance of a total loss."""
        protection, solver, tolerance = self.measured.strategy
        schedule = self.measured.schedule(
            self.layout.planner, size, self.layout.compute_ranks, most_steps
        )
        survived = self.layout.failures_survived(solver, tolerance)
        seconds, chances = expected_time(protection, schedule, costs, mtbf_seconds, survived)
        return np.where(seconds < _FOREVER_SECONDS, seconds, np.inf), chances

    def extrapolated_seconds(self, size: int, mtbf_seconds: float) -> np.ndarray:
        """Return the expected seconds, drawn with only the error of carrying the work there."""
        costs = self.costs(size).each(lambda seconds: np.full_like(seconds, seconds[0]))
        drift = self.measured.work.drift(size, self.layout.compute_ranks)
        costs = replace(costs, work=costs.work * uncertain_factor("extrapolation", drift))
        return self.expected(size, costs, np.array(mtbf_seconds))[0]

    def watts(self, size: int, energy: Metric) -> np.ndarray | None:
        """Return the uncertain mean power of the job, if any job's was measured.

        A meter also counts what a node draws when idle. On another number of nodes, the power lies
        between that of as many ranks and that of as many nodes.
        """
        if not self.measured.watts:
            return None
        watts = self.measured.watts.at(size, self.layout.compute_ranks) * self.ranks
        if energy.column == WHOLE_JOB_ENERGY:
            watts = watts * uncertain_factor("power of the solve", _WHOLE_JOB_DEVIATION)
        _, solver, tolerance = self.measured.strategy
        nodes = self.layout.nodes(solver, tolerance) / self.measured_layout.nodes(solver, tolerance)
        return watts if energy.is_estimate else watts * between("idle power", 1, nodes)
