"""Import and export of the Standard Workload Format (SWF) of the Parallel Workloads Archive.

An SWF log has a header of comment lines, and then a line of 18 numbers per job, in which -1 means
unknown. Start at importing.py, which lists the fields.
"""
