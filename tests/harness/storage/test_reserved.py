"""HDF5 itself reads back what was written behind its back."""

import mmap
import tempfile
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from solvemeter.harness.storage.hdf5 import RUN_FORMAT, create_file, open_file
from solvemeter.harness.storage.reserved import ReservedTable

TYPES = {"code": np.dtype(np.int16), "counters/x": np.dtype(float), "sparse": np.dtype(float)}
WRITERS = st.lists(st.tuples(st.integers(1, 9000), st.booleans()), min_size=1, max_size=5)


@given(WRITERS, st.integers(100, 5000))
def test_every_row_arrives_and_little_is_left_to_the_creator(writers, block_rows):
    ends = [0, *accumulate(rows for rows, _ in writers)]
    truth = {"code": np.arange(ends[-1]) % 999, "counters/x": np.arange(ends[-1]) / 7}
    with tempfile.NamedTemporaryFile() as path:
        with create_file(Path(path.name), RUN_FORMAT) as file:
            table, left_over = ReservedTable.create(file.sink, file, TYPES, ends[-1]), []
            for (start, stop), (_, sees_file) in zip(pairwise(ends), writers, strict=True):
                cuts = pairwise([*range(start, stop, block_rows), stop])
                blocks = ({name: truth[name][a:b] for name in truth} for a, b in cuts)
                seen = table if sees_file else replace(table, path=f"{path.name}.elsewhere")
                fillings = list(seen.fill(range(start, stop), blocks))
                left_bytes = sum(len(piece.content) for each in fillings for piece in each.pieces)
                assert left_bytes < 2 * mmap.PAGESIZE * len(TYPES) or not sees_file
                left_over += fillings
            for filling in left_over:
                table.complete(file.sink, filling)
            file["later"] = np.arange(100)
        with open_file(Path(path.name), RUN_FORMAT) as file:
            for name, values in (truth | {"sparse": np.nan, "later": np.arange(100)}).items():
                np.testing.assert_array_equal(file[name][:], values)
