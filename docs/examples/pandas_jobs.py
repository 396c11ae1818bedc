"""Read a campaign's job table into pandas."""

from solvemeter import load

jobs = load("sweep.h5").tables["jobs"].to_pandas()

lu = jobs[jobs.solver == "lu"]
print(lu[["solver", "size", "repetition", "status", "solve_seconds"]], end="\n\n")

passed = jobs[jobs.status == "passed"]
print(passed.pivot_table("gflops", index="size", columns="solver", aggfunc="median"))
