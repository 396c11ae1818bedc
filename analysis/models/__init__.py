"""Models that predict from measurements: job costs, burst IPC and the cheapest fault protection.

`jobs` predicts a job's runtime, energy and power, `ipc` predicts a burst's instructions per cycle,
and `advice` recommends a fault protection. Each names the module to read first. The modules at this
level hold what the first two share, such as the file format (`store.py`).
"""
