"""Energy accounting for every job of a cluster, as it runs on each compute node.

A scheduler's hook (hooks.py) notes when a job begins and ends. One service per node (service.py)
samples the meters, splits their energy among the jobs (sharing.py), and publishes each job's share
in the accounting directory (directory.py). `analysis/jobs/accounting.py` adds the shares up.
"""
