"""What works on whole nodes, without MPI ranks: measure and monitor."""
