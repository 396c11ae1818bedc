"""Users' own solvers, which run as workloads without any change to the package.

`interface.py` has the classes that a user extends, `finding.py` imports a solver by its name, and
`workload.py` runs and verifies it.
"""
