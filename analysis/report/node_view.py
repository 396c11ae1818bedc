"""The report's section that compares each node with the others that did the same work."""

from collections.abc import Iterator

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.nodes import NodeRatios, compare_nodes
from solvemeter.analysis.report.drawing import colour, error_bar_lengths, new_figure, short_labels
from solvemeter.analysis.report.page import Block

_MAX_NODES, _MAX_NAMED = 24, 3
#: The finding for one node, by the quantity and by whether the values are those of whole jobs.
_OUTLIER_SENTENCES = {
    ("time", False): "{} took {} times as long as the other nodes for the same work.",
    ("time", True): "Jobs on {} took {} times as long as the same jobs on other nodes.",
    ("power", False): "{} drew {} times the power of the other nodes for the same work.",
    ("power", True): "Jobs on {} drew {} times the power of the same jobs on other nodes.",
}
_EXCESSES = {"time": "took clearly longer", "power": "drew clearly more power"}


def node_view(configurations: Configurations, nodes: pl.DataFrame) -> Iterator[Block]:
    """Yield the section "By node", or nothing if the jobs allow no comparison of nodes.

    `nodes` has the measurements of each job's nodes.
    """
    if not (compared := compare_nodes(configurations, nodes)):
        return
    every = {node for each in compared for node in each.by_node}

    def prominence(node: str) -> tuple[bool, float]:
        worst = max(each.by_node[node].value for each in compared if node in each.by_node)
        return node in marked, worst

    marked = {node for each in compared for node in each.outliers()}
    shown = sorted(sorted(sorted(every), key=prominence)[-_MAX_NODES:])
    figure, panels = new_figure(len(compared), row_inches=1 + 0.2 * len(shown))
    for axes, each in zip(panels, compared, strict=True):
        outliers = each.outliers()
        for place, node in enumerate(shown):
            if ratio := each.by_node.get(node):
                shade = colour(5 if node in outliers else 0)
                axes.errorbar(
                    ratio.value, place, None, error_bar_lengths([ratio]), "o", color=shade, ms=4
                )
        axes.axvline(1, color="black", linewidth=0.8)
        # A node with few jobs can have a vast interval, which would hide all the others.
        values = [1, *(ratio.value for ratio in each.by_node.values())]
        left, right = axes.dataLim.intervalx
        low, high = max(left, min(values) / 1.5), min(right, max(values) * 1.5)
        axes.set_xlim(0.98 * low, 1.02 * high)
        axes.set_yticks(range(len(shown)), short_labels(shown))
        axes.set(xlabel=f"{each.title} relative to other nodes", ylim=(len(shown) - 0.5, -0.5))

    text = (
        "Each node's time or power is divided by that of the other nodes for the same work. The "
        "95% confidence intervals hold for all nodes together. A node is drawn in red if it is "
        "clearly more than 5% above the others."
    )
    if len(shown) < len(every):
        text += f" Of {len(every):,} nodes, the {len(shown)} with the highest ratios are shown."
    rows = [[node, *(each.by_node.get(node) for each in compared)] for node in shown]
    headings = ["Node", *(each.title for each in compared)]
    finding = "\n".join(map(_finding, compared))
    yield Block("By node", text, headings, rows, figure, finding=finding)


def _finding(ratios: NodeRatios) -> str:
    """Return sentences that name the outlying nodes, or that say that there are none.

    The nodes are those of `ratios.outliers()`, which were clearly slower or drew clearly more
    power, depending on `ratios.quantity`.
    """
    excess = _EXCESSES[ratios.quantity]
    if not (nodes := ratios.outliers()):
        return f"No node {excess} than the others."
    form = _OUTLIER_SENTENCES[ratios.quantity, ratios.is_of_whole_jobs]
    sentences = [form.format(node, ratios.by_node[node]) for node in nodes[:_MAX_NAMED]]
    if nodes[_MAX_NAMED:]:
        sentences.append(f"In all, {len(nodes):,} nodes {excess} than the others.")
    return " ".join(sentences)
