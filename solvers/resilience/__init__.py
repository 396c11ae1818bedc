"""Fault tolerance: recovering the data of lost ranks, and replacing processes that die.

Start with `protection.py`, the interface that `checksums.py` implements for IMe and `parity.py` for
LU. `disk.py` writes checkpoints to disk. `process_group.py` and `ulfm.py` manage the processes.
"""
