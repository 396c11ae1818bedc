"""The choice of the kernel and the number of threads for an elimination's large products."""

from threadpoolctl import threadpool_info

_INSTRUCTIONS_BY_BLAS_KERNEL = {
    **dict.fromkeys(("SkylakeX", "Cooperlake", "SapphireRapids"), "avx512"),
    **dict.fromkeys(("Haswell", "Zen"), "avx2"),
}


def choose_gemm() -> tuple[str, int]:
    """Return the kernel for the large products, "avx512", "avx2" or "blas", and its threads.

    solvemeter's kernel follows OpenBLAS's choice of instruction set, and has as many threads as
    BLAS may use. Any other BLAS computes the products itself.
    """
    libraries = [found for found in threadpool_info() if found["user_api"] == "blas"]
    choices = {
        _INSTRUCTIONS_BY_BLAS_KERNEL.get(found.get("architecture"), "blas") for found in libraries
    }
    threads = min((found["num_threads"] for found in libraries), default=1)
    return choices.pop() if len(choices) == 1 else "blas", threads
