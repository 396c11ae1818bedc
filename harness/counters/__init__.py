"""Hardware performance counters, read through PAPI or Linux's perf events.

Start with selection.py, which chooses the source and groups the events into sets. base.py defines
the interface that papi.py and perf.py implement.
"""
