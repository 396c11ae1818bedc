"""Hardware performance counters, named by PAPI or by solvemeter's own table.

A source says which of Linux's perf events make up each named event, and the interposer library
opens them on all threads; see interception/native/counters.h. Start with selection.py, which
chooses the source and groups the events into sets. base.py defines the interface that papi.py and
perf.py implement.
"""
