"""The sections on a run's point-to-point messages: the communication matrix and their sizes."""

from collections.abc import Iterator, Sequence
from heapq import nlargest

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from solvemeter.analysis.report.drawing import new_figure
from solvemeter.analysis.report.page import Block, Share
from solvemeter.analysis.traces.findings import Breakdown
from solvemeter.analysis.traces.traffic import Route, SizeClass

_MATRIX = "Communication matrix"
#: The most cells along a side of the matrix. Each then still has a few pixels.
_MAX_CELLS = 128
_LISTED_ROUTES, _MAX_SIZE_TICKS = 8, 7


def traffic_blocks(breakdown: Breakdown, ranks: int) -> Iterator[Block]:
    """Yield the sections on the messages between a run's `ranks`, if they were recorded."""
    if breakdown.messages and breakdown.message_sizes:
        yield _matrix(breakdown.messages, ranks)
        yield _sizes(breakdown.message_sizes)
    elif breakdown.messages is not None:
        yield Block(_MATRIX, "No point-to-point messages were sent.")


def _matrix(routes: Sequence[Route], ranks: int) -> Block:
    columns = {
        name: np.fromiter((getattr(route, name) for route in routes), np.int64, len(routes))
        for name in Route.__struct_fields__
    }
    ranks = int(max(ranks, columns["source"].max() + 1, columns["target"].max() + 1))
    group, total = -(-ranks // _MAX_CELLS), int(columns["bytes"].sum())
    text = f"In all, the ranks sent {columns['messages'].sum():,} point-to-point messages with"
    text += f" {total:,} bytes. Collective and one-sided operations are not included."
    text += " A white cell has none."
    if group > 1:
        text += f" Each cell has the sum for {group} senders and {group} receivers."
    rows = [
        [route.source, route.target, route.messages, route.bytes, Share(route.bytes / (total or 1))]
        for route in nlargest(_LISTED_ROUTES, routes, key=lambda route: route.bytes)
    ]
    if len(rows) < len(routes):
        text += f" The table has the {len(rows)} of the {len(routes):,} pairs with the most bytes."
    headings = ["Sender", "Receiver", "Messages", "Bytes", "Share of bytes"]
    return Block(_MATRIX, text, headings, rows, _matrix_figure(columns, ranks, group))


def _matrix_figure(routes: dict[str, np.ndarray], ranks: int, group: int) -> Figure:
    """Draw the bytes and the messages between ranks, with `group` ranks along each cell's side."""
    figure, panels = new_figure(2, row_inches=4.2)
    cells = -(-ranks // group)
    for axes, name in zip(panels, ("bytes", "messages"), strict=True):
        sums = np.zeros((cells, cells))
        np.add.at(sums, (routes["source"] // group, routes["target"] // group), routes[name])
        least, most = sums[sums > 0].min(initial=max(sums.max(), 1)), max(sums.max(), 1)
        is_wide = most > 100 * least
        image = axes.imshow(
            np.ma.masked_equal(sums, 0),
            cmap="viridis_r",
            norm=LogNorm(least, most) if is_wide else Normalize(0, most),
            extent=(-0.5, cells * group - 0.5, cells * group - 0.5, -0.5),
            interpolation="nearest",
        )
        # An inset moves with its panel when the figure is laid out for another width.
        bar = axes.inset_axes((1.03, 0, 0.04, 1))
        ticks = None if is_wide else MaxNLocator(6, integer=True)
        figure.colorbar(image, bar, ticks=ticks, format=EngFormatter(sep=""))
        axes.set(title=name.capitalize(), xlabel="Receiver", ylabel="Sender")
        axes.spines[:].set(visible=True, position=("outward", 2))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return figure


def _sizes(sizes: Sequence[SizeClass]) -> Block:
    places = [size.up_to_bytes.bit_length() for size in sizes]
    step = -(-(max(places) - min(places) + 1) // _MAX_SIZE_TICKS)
    ticks = range(min(places), max(places) + 1, step)
    figure, panels = new_figure(2)
    for axes, name in zip(panels, ("messages", "bytes"), strict=True):
        axes.bar(places, [getattr(size, name) for size in sizes])
        axes.set_xticks(ticks, [_size_text(2**place // 2) for place in ticks])
        axes.set(xlabel="Message size, up to", ylabel=name.capitalize(), ylim=(0, None))
        axes.set_xlim(min(places) - 1, max(places) + 1)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    commonest = max(sizes, key=lambda size: size.messages)
    share = commonest.messages / sum(size.messages for size in sizes)
    text = "A bar has the messages of more than half its size, and at most that size. The fullest"
    text += f" is that of {_size_text(commonest.up_to_bytes)}, with {share:.0%} of all messages."
    return Block("Message sizes", text, figure=figure)


def _size_text(size_bytes: int) -> str:
    """Format a power of two, or 0, as in "64 KiB"."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes >> 10 * power} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
