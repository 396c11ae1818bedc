"""The interposer: a C library that intercepts a process's MPI calls and logs its bursts.

A burst is the computation between two MPI calls. Start at `calls.py`, the table of intercepted
functions, from which `write_wrappers.py` generates C wrappers during the build. The rest of the
library is in native/; there, start at threads.h, bursts.c and transfers.h. `library.py` loads the
library into Python, and `logs.py` reads what it wrote.
"""
