"""The family of dense workloads: LU, IMe and ScaLAPACK.

Start with `lu.py` for an algorithm. `one_precision.py` has the state that the recovery loop
advances for LU and IMe, and `mixed.py` wraps two such states for mixed precision.
"""

from solvemeter.solvers.methods import ime, lu, scalapack

METHODS = {method.name: method for method in (lu.Lu(), ime.Ime(), scalapack.Scalapack())}
