"""Recording inside a rank: what a solve or a `Session` appends to its run's spool.

Start at `session.py` for the public class, or at `recorder.py` for the recorder that sessions and
solves share.
"""
