"""Limiting BLAS, OpenMP and XGBoost to one thread during training and prediction.

The models' matrices and trees are small. More threads gain little, and on a loaded machine they
spin while they wait for each other, which can make training ten times slower or worse.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

#: Parameters for every XGBoost call, since OpenMP's limit holds only in the thread that set it.
ONE_THREAD = {"nthread": 1}


@contextmanager
def one_native_thread() -> Iterator[None]:
    """Limit the BLAS and OpenMP libraries that are loaded to one thread, until the block ends."""
    with threadpool_limits(1):
        yield
