"""Analysis of what single runs recorded: their bursts, hardware counters and power samples.

A burst is a stretch of computation between two MPI calls. Start with `reading`, which streams a
run's bursts, and `totals`, which adds them up. `breakdown` says where and why a run lost time, and
`what_if` replays it on another machine. `scaling` compares runs at several rank counts.
"""
