"""The expected time and energy of one strategy, on the nodes that the question describes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.models.advice.costs import MeasuredCosts
from solvemeter.analysis.models.advice.expectation import Costs, expected_time
from solvemeter.analysis.models.advice.question import Layout
from solvemeter.analysis.models.advice.scaling_laws import log_uniform, uncertain_factor

#: A solve that is expected to take longer than this counts as never ending.
_FOREVER_SECONDS = 1e18
#: The recursion takes time and memory for each step, so a longer solve gets a larger block size.
_MAX_STEPS = 2000
#: The standard deviation of a cost's logarithm, for a factor of e in the ranks on a node.
_PLACEMENT_DEVIATION = 0.2
#: The column with the energy of an entire job, as opposed to that of its solve.
WHOLE_JOB_ENERGY = "energy_joules"
#: The standard deviation of the logarithm of a solve's power, given that of its whole job.
_WHOLE_JOB_DEVIATION = 0.15


@dataclass(frozen=True)
class CostEstimator:
    """An estimator of one strategy's expected time and power for the solve in question.

    `layout` is the placement that the user asked about, and `measured_layout` is that of the
    measured jobs. `restart_seconds` is the user's restart time, or None to use the measured one.
    """

    measured: MeasuredCosts
    layout: Layout
    measured_layout: Layout
    restart_seconds: float | None

    @property
    def ranks(self) -> int:
        """The number of ranks in the job: compute ranks and spares."""
        _, solver, tolerance = self.measured.strategy
        return self.layout.compute_ranks + self.layout.spare_ranks(solver, tolerance)

    @property
    def placement_distance(self) -> float:
        """The absolute logarithm of the ratio of the asked to the measured ranks per node."""
        layouts = self.layout, self.measured_layout
        asked, measured = (min(each.ranks_per_node, self.ranks) for each in layouts)
        return abs(math.log(asked / measured))

    def costs(self, size: int) -> Costs:
        """Return the seconds of each part of a solve of this matrix size, as Monte Carlo draws.

        Each array has the central estimate first, and then the draws. They spread further if the
        ranks per node differ from those of the measured jobs.
        """
        strategy = self.measured.strategy
        ranks_lost = self.layout.ranks_lost(*strategy[1:]) if strategy.is_in_memory else 1
        costs = self.measured.costs(
            size, self.layout.compute_ranks, self.restart_seconds, ranks_lost
        )
        deviation = _PLACEMENT_DEVIATION * math.sqrt(self.placement_distance)
        factor = uncertain_factor("placement", deviation)
        return replace(costs.each(lambda seconds: seconds * factor), restart=costs.restart)

    def expected(
        self, size: int, costs: Costs, mtbf_seconds: np.ndarray, max_steps: int = _MAX_STEPS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a solve's expected seconds under failures, and its chance of losing all work.

        Both arrays have a value for each draw of `costs` and `mtbf_seconds`. The time is infinite
        for a solve that would practically never end. A solve of more than `max_steps` steps is
        modelled with a larger block size.
        """
        protection, solver, tolerance = self.measured.strategy
        schedule = self.measured.schedule(
            self.layout.planner, size, self.layout.compute_ranks, max_steps
        )
        survived = self.layout.failures_survived(solver, tolerance)
        seconds, chances = expected_time(protection, schedule, costs, mtbf_seconds, survived)
        return np.where(seconds < _FOREVER_SECONDS, seconds, np.inf), chances

    def extrapolated_seconds(self, size: int, mtbf_seconds: float) -> np.ndarray:
        """Return draws of the expected time that vary only by the work's extrapolation error."""
        costs = self.costs(size).each(lambda seconds: np.full_like(seconds, seconds[0]))
        extrapolation_error = self.measured.work.extrapolation_error(
            size, self.layout.compute_ranks
        )
        costs = replace(
            costs, work=costs.work * uncertain_factor("extrapolation", extrapolation_error)
        )
        return self.expected(size, costs, np.array(mtbf_seconds))[0]

    def watts(self, size: int, energy: Metric) -> np.ndarray | None:
        """Return the job's mean power as a central estimate followed by Monte Carlo draws.

        Return None if the measured jobs have no power. `energy` is the metric that their power came
        from. A meter also counts what a node draws when idle. So on another number of nodes than
        was measured, a metered power lies between scaling by the ranks alone and scaling by the
        nodes as well.
        """
        if not self.measured.watts:
            return None
        watts = self.measured.watts.at(size, self.layout.compute_ranks) * self.ranks
        if energy.column == WHOLE_JOB_ENERGY:
            watts = watts * uncertain_factor("power of the solve", _WHOLE_JOB_DEVIATION)
        _, solver, tolerance = self.measured.strategy
        nodes = self.layout.nodes(solver, tolerance) / self.measured_layout.nodes(solver, tolerance)
        return watts if energy.is_estimate else watts * log_uniform("idle power", 1, nodes)
