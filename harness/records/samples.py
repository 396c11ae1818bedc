"""The names with which a run's file marks sampled time that is not in a known function."""

#: The function of the site that stands for a thread's time in the kernel.
IN_KERNEL = "(kernel)"
#: The function of the site that stands for CPU time of which no samples were taken or kept.
NOT_SAMPLED = "(not sampled)"
#: The function of the sites in a stripped OpenBLAS at which its threads wait.
BLAS_THREAD_POOL = "(OpenBLAS's thread pool)"
#: The start of the note that says why some ranks have no samples.
NO_SAMPLES_OF = "no code was sampled on"
