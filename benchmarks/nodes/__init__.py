"""What works on whole nodes, without MPI ranks: measure, monitor and doctor."""
