"""Reading results and outside formats. Nothing here starts MPI."""
