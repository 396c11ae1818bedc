"""Starting MPI ranks and other child processes, and making sure that they terminate.

Start with launchers.py, which builds an mpiexec or srun command from a placement (placement.py) on
the job's hosts (allocation.py). openmpi.py and vendors.py hold each launcher's options.
processes.py runs child processes, and library.py loads MPI in a rank.
"""
