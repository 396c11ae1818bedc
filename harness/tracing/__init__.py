"""Bursts, counters and energy of a program that knows nothing of us."""
