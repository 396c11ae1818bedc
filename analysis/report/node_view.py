"""Each node beside its peers."""

from collections.abc import Iterator

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.nodes import NodeRatios, compare_nodes
from solvemeter.analysis.report.drawing import colour, error_reach, new_figure, short_labels
from solvemeter.analysis.report.page import Block

_MOST_NODES, _MOST_NAMED = 24, 3


def node_view(configurations: Configurations, nodes: pl.DataFrame) -> Iterator[Block]:
    if not (compared := compare_nodes(configurations, nodes)):
        return
    every = {node for each in compared for node in each.by_node}

    def prominence(node: str) -> tuple[bool, float]:
        worst = max(each.by_node[node].value for each in compared if node in each.by_node)
        return node in marked, worst

    marked = {node for each in compared for node in each.standing_out()}
    shown = sorted(sorted(sorted(every), key=prominence)[-_MOST_NODES:])
    figure, panels = new_figure(len(compared), row_inches=1 + 0.2 * len(shown))
    for axes, each in zip(panels, compared, strict=True):
        standing_out = each.standing_out()
        for place, node in enumerate(shown):
            if ratio := each.by_node.get(node):
                shade = colour(5 if node in standing_out else 0)
                axes.errorbar(
                    ratio.value, place, None, error_reach([ratio]), "o", color=shade, ms=4
                )
        axes.axvline(1, color="black", linewidth=0.8)
        # A node with few jobs can have a vast interval, which would hide all the others.
        values = [1, *(ratio.value for ratio in each.by_node.values())]
        left, right = axes.dataLim.intervalx
        low, high = max(left, min(values) / 1.5), min(right, max(values) * 1.5)
        axes.set_xlim(0.98 * low, 1.02 * high)
        axes.set_yticks(range(len(shown)), short_labels(shown))
        axes.set(xlabel=f"{each.title}, over its peers'", ylim=(len(shown) - 0.5, -0.5))

    text = (
        "Each node's figure over that of the others that did the same work, with 95% intervals "
        "that hold for all nodes together. Red marks one that is clearly more than 5% above."
    )
    if len(shown) < len(every):
        text += f" These are the {len(shown)} highest of {len(every):,} nodes."
    rows = [[node, *(each.by_node.get(node) for each in compared)] for node in shown]
    headings = ["Node", *(each.title for each in compared)]
    yield Block("By node", text, headings, rows, figure, finding=" ".join(map(_finding, compared)))


def _finding(ratios: NodeRatios) -> str:
    if not (nodes := ratios.standing_out()):
        return f"No node stands out as {ratios.fault}."
    named = [f"{node} at {ratios.by_node[node]}" for node in nodes[:_MOST_NAMED]]
    more = f", and {len(nodes) - _MOST_NAMED} more" if nodes[_MOST_NAMED:] else ""
    return f"{ratios.fault.capitalize()} beside its peers: {'; '.join(named)}{more}."
