"""c -= a @ b where c has few columns, by our own kernel or by BLAS."""

from collections.abc import Callable

from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Reals, allocate_bytes

_AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")


def narrow_product(dtype: DTypeLike) -> Callable[[Reals, Reals, Reals], None]:
    """Ours has one thread and AVX-512, so it serves only where BLAS is set to the same."""
    libraries = [found for found in threadpool_info() if found["user_api"] == "blas"]
    settings = {(found.get("architecture"), found["num_threads"]) for found in libraries}
    if not settings or not settings <= {(kernel, 1) for kernel in _AVX512_KERNELS}:
        return _dense.subtract_product
    packed = allocate_bytes(_dense.NARROW_PACKED_BYTES).view(dtype)
    return lambda c, a, b: _dense.subtract_narrow_with_avx512(c, a, b, packed)
