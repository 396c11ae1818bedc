"""The names with which a run's file marks sampled time that is not in a known function."""

import re

#: The function of the site that stands for a thread's time in the kernel.
IN_KERNEL = "(kernel)"
#: The function of the site that stands for CPU time of which no samples were taken or kept.
NOT_SAMPLED = "(not sampled)"
#: The function of the site that stands for the kernel's library of clock functions, the vDSO.
READING_CLOCK = "(reading the clock)"
#: The function of the sites in a stripped OpenBLAS at which its threads wait.
BLAS_THREAD_POOL = "(OpenBLAS's thread pool)"
#: The start of the note that says why some ranks have no samples.
NO_SAMPLES_OF = "no code was sampled on"

#: Code that was inlined from these headers, such as that of std::vector, counts as its caller's.
SYSTEM_HEADER = re.compile(r"^/usr/include/|/include/c\+\+/|/lib(64)?/(gcc|clang)/")
# A wheel's copy of a library has a hash in its name, as in libgomp-6a29c32d.so.1.
OPENMP_LIBRARY = re.compile(r"lib(gomp|omp|iomp5)[-.]")
MPI_LIBRARY = re.compile(
    r"lib(solvemeter_interposer|mpi|mpich|mpi_abi|open-pal|open-rte|pmix|fabric|uc[mpst]"
    r"|event_core)[-.]|mca_"
)
BLAS_LIBRARY = re.compile(r"lib\w*(blas|blis)")
# The threads of OpenBLAS and BLIS wait in these functions, for work or for each other.
BLAS_WAITING = re.compile(
    r"blas_thread_server|exec_blas|inner_(advanced_)?thread|bli_thrcomm_\w*barrier|"
    + re.escape(BLAS_THREAD_POOL)
)
YIELDING = re.compile(r"\w*sched_yield$")
