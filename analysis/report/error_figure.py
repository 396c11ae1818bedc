"""How the predictors of jobs err."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.job_evaluation import Evaluation
from solvemeter.analysis.report.drawing import new_figure


def error_histograms(
    evaluations: Mapping[str, Mapping[str, Evaluation | None]], energy_is_estimate: bool
) -> Figure:
    targets = [name for name in TARGETS if any(by[name] for by in evaluations.values())]
    figure, panels = new_figure(max(1, len(targets)))
    for axes, target in zip(panels, targets, strict=False):
        errors = {model: e.errors_percent for model, by in evaluations.items() if (e := by[target])}
        reach = max(1.0, *(float(np.percentile(abs(each), 99)) for each in errors.values()))
        for model, values in errors.items():
            bins = np.linspace(-reach, reach, int(np.clip(np.sqrt(len(values)), 8, 50)) + 1)
            label = f"{model}, MAPE {abs(values).mean():.1f}%"
            axes.stairs(*np.histogram(values.clip(-reach, reach), bins), label=label, linewidth=1.5)
        is_estimate = target == "energy" and energy_is_estimate
        title = TARGETS[target].title + (" (estimate)" if is_estimate else "")
        xlabel = "Error of the prediction (%); the end bins hold all beyond"
        axes.set(title=title, xlabel=xlabel, ylabel="Test jobs")
        axes.legend(fontsize=8)
    return figure
