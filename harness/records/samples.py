"""The names with which a run's file marks time that has no sample of the program's own code."""

#: The function of the site that stands for a thread's time in the kernel.
IN_KERNEL = "(kernel)"
#: The function of the site that stands for CPU time of which no samples were taken or kept.
NOT_SAMPLED = "(not sampled)"
#: The start of the note that says why some ranks have no samples.
NO_SAMPLES_OF = "no code was sampled on"
