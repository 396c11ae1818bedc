"""One compiled library that sees every MPI call of a process, and logs the bursts between them."""
