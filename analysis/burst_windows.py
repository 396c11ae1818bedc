"""A run's bursts in the order of time, though the file has them rank by rank."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.burst_blocks import burst_frames

WINDOW_BURSTS = 100_000
_PROBES_PER_WINDOW = 100


def window_edges_seconds(path: Path) -> np.ndarray:
    """Between stretches of time in which about equally many bursts start."""
    step = max(WINDOW_BURSTS // _PROBES_PER_WINDOW, 1)
    random = np.random.default_rng(0)  # A fixed stride could keep pace with the ranks' steps.
    starts = (frame["start_seconds"].to_numpy() for frame in burst_frames(path, ["start_seconds"]))
    probes = np.concatenate([random.choice(each, -(-len(each) // step)) for each in starts])
    return np.unique(np.sort(probes)[_PROBES_PER_WINDOW::_PROBES_PER_WINDOW])


def in_windows(
    frames: Iterable[pl.DataFrame], edges_seconds: np.ndarray, folder: Path
) -> Iterator[pl.DataFrame]:
    """The bursts that start in each window, in turn. They wait in a nameless file in `folder`."""
    places: list[list[tuple[int, int]]] = [[] for _ in range(len(edges_seconds) + 1)]
    with tempfile.TemporaryFile(dir=folder) as spill:
        for frame in frames:
            windows = np.searchsorted(edges_seconds, frame["start_seconds"].to_numpy(), "right")
            parts = frame.with_columns(window=windows).partition_by("window", as_dict=True)
            for (window,), part in parts.items():
                part.drop("window").write_ipc_stream(content := io.BytesIO(), compression="lz4")
                places[window].append((spill.tell(), spill.write(content.getbuffer())))

        def read(offset: int, size: int) -> pl.DataFrame:
            spill.seek(offset)
            return pl.read_ipc_stream(spill.read(size))

        for of_window in filter(None, places):
            yield pl.concat(read(*place) for place in of_window)
