"""Read solvemeter's tables into pandas with h5py alone."""

import h5py
import pandas as pd


def read_column(dataset):
    """Return a column with text in place of bytes, and names in place of codes."""
    if h5py.check_string_dtype(dataset.dtype):
        text = pd.Series(dataset.asstr()[:])
        return text.mask(text == "")  # Empty text is a missing value.
    values = pd.Series(dataset[:])
    if codes := h5py.check_enum_dtype(dataset.dtype):
        return values.map({code: name for name, code in codes.items()})
    if dataset.attrs.get("kind") == "flag":
        return values.astype("boolean")
    return values


def read_table(group):
    """Return a table, including the columns of subgroups such as bursts/counters."""
    columns = {}
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            columns.update(read_table(item))
        else:
            columns[name] = read_column(item)
    return pd.DataFrame(columns)


with h5py.File("sweep.h5") as file:
    jobs = read_table(file["jobs"])
print(jobs.loc[jobs.solver == "lu", ["solver", "size", "energy_measured", "gflops"]], end="\n\n")

with h5py.File("run.h5") as file:
    print(file["result"].attrs["gflops"], end="\n\n")
    bursts, sensors, samples = (read_table(file[name]) for name in ("bursts", "sensors", "samples"))
print(bursts.loc[bursts.part == "panel", ["phase", "step", "part", "call"]].head(3), end="\n\n")
print(samples.join(sensors, on="sensor").groupby("name").value.max())
