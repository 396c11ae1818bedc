"""The programs and libraries that our solvers are compared with."""
