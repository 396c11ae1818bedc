"""Serial compute kernels. They release the GIL and know nothing of MPI."""
