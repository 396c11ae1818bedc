"""Read a run's result, bursts and samples into pandas."""

from solvemeter import load

data = load("run.h5")
print(data.kind, data.attributes["result"]["gflops"], end="\n\n")

bursts = data.tables["bursts"].to_pandas()
bursts["seconds"] = bursts.end_seconds - bursts.start_seconds
solve = bursts[bursts.phase == "solve"]
print(solve.groupby("part")[["seconds", "call_seconds"]].sum(), end="\n\n")

sensors = data.tables["sensors"].to_pandas()
samples = data.tables["samples"].to_pandas().join(sensors, on="sensor")
print(samples.groupby(["node", "name", "unit"]).value.agg(["count", "min", "max"]), end="\n\n")

print("Missing values:")
print(bursts[["phase", "step", "ipc"]].isna().sum().to_dict(), "of", len(bursts), "bursts")
