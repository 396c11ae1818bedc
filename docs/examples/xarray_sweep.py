"""Turn a campaign's job table into arrays over its dimensions."""

from solvemeter import load

jobs = load("sweep.h5").tables["jobs"].to_pandas()
passed = jobs[jobs.status == "passed"].set_index(["solver", "size", "repetition"])
sweep = passed[["solve_seconds", "gflops"]].to_xarray()
print(sweep, end="\n\n")

seconds = sweep.solve_seconds.median("repetition")
print(seconds.sel(solver="ime") / seconds.sel(solver="lu"))
