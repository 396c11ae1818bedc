"""Campaigns: sweeps of jobs that are described in a TOML file and collected into one dataset.

Start with `campaign.py`. In the order of use, `settings.py` reads the file, `sweep.py` expands it
into jobs, `script.py` writes their scripts, `submitter.py` feeds them to one of the `schedulers`,
`journal.py` records their progress, and `collect.py` gathers the results.
"""
