"""Analysis of what single runs recorded: their bursts, hardware counters and power samples.

A burst is a stretch of computation between two MPI calls. Start with `reading`, which streams a
run's bursts, and `totals`, which adds them up. `scaling` compares runs at several rank counts.
"""
