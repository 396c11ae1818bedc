"""Measurement of any mpi4py program: phases, bursts, counters, energy, and their file."""
