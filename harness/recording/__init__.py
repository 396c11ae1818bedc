"""What a rank of a solve or of a `Session` appends to its run's spool. Start at `recorder.py`."""
