"""Importers for the job logs of Slurm (`sacct`), PBS, Torque, LSF and Intel Netbatch.

Each importer has a function `read` that returns a dataset; lsf.py is the shortest example. All but
Netbatch parse their log into records, which records.py and merging.py turn into the job table. See
docs/reference/scheduler-logs.md.
"""
