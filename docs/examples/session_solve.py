"""Record the phases of a solve. Run: mpiexec -n 2 python session_solve.py"""

from solvemeter import GeneratedSystem, Session, solve

with Session("observed.h5") as session:
    solve(GeneratedSystem(2000, seed=1), session.comm, observer=session)
