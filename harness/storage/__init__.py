"""The HDF5 files. Nothing here starts MPI."""
