"""Open one table of a file directly in xarray."""

import xarray as xr

with xr.open_dataset("sweep.h5", group="jobs", engine="h5netcdf", phony_dims="sort") as table:
    (rows,) = table.dims
    jobs = table[["solver", "size", "solve_seconds"]].rename({rows: "job"}).load()

jobs["solver"] = jobs.solver.astype(str)
print(jobs.isel(job=jobs.solver == "lu"))
