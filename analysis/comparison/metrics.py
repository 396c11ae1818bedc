"""The metrics by which jobs are compared: their titles, display units and derivation."""

import math
from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.formatting import is_setting
from solvemeter.analysis.jobs.schema import GIGAFLOP_OF_A_SOLVE, JOULES_PER_KWH
from solvemeter.analysis.uncertainty import Estimate, digits

#: The display units for each suffix of a column's name, as (unit, size, smallest value it suits).
_UNITS = {
    "joule_seconds": (("J·s", 1, 0), ("kJ·s", 1e3, 1e4), ("MJ·s", 1e6, 1e7), ("GJ·s", 1e9, 1e10)),
    "seconds": (("ms", 1e-3, 0), ("s", 1, 0.05), ("h", 3600, 36_000)),
    "joules": (("mJ", 1e-3, 0), ("J", 1, 0.1), ("Wh", 3600, 3600), ("kWh", 3.6e6, 3.6e6)),
    "watts": (("W", 1, 0), ("kW", 1e3, 1e4)),
    "grams": (("mg", 1e-3, 0), ("g", 1, 0.1), ("kg", 1e3, 1e3)),
}
#: The title under which each column is displayed.
TITLES = {
    **{"solve_seconds": "Solve time", "runtime_seconds": "Runtime", "gflops": "Gflop/s"},
    **{"solve_energy_joules": "Solve energy", "energy_joules": "Energy"},
    **{"mean_power_watts": "Mean power", "peak_power_watts": "Peak power"},
    **{"gflops_per_watt": "Gflop/s per watt", "energy_delay_joule_seconds": "Energy × delay"},
    "job_gflops_per_watt": "Whole job's Gflop/s per watt",
    "job_energy_delay_joule_seconds": "Whole job's energy × delay",
    **{"carbon_grams": "CO₂", "cost": "Cost"},
    **{"encode_seconds": "Encoding", "checkpoint_seconds": "Checkpoints"},
    **{"recover_seconds": "Recovery", "redone_seconds": "Redone work"},
}
#: The metrics that are derived from a solve's energy, from a whole job's energy, and from a tariff.
FROM_SOLVE_ENERGY = ("gflops_per_watt", "energy_delay_joule_seconds")
FROM_JOB_ENERGY = ("job_gflops_per_watt", "job_energy_delay_joule_seconds")
CHARGES = ("carbon_grams", "cost")
_FRACTION_SUFFIXES = ("_efficiency", "load_balance", "_share")
_ENERGY_NAME_PARTS = ("joule", "per_watt", "carbon_grams", "cost")


@dataclass(frozen=True)
class Metric:
    """A column of the job table, with the title and the unit in which it is displayed.

    `unit_size` is the display unit in the column's own unit, such as 3600 for joules shown as Wh.
    `is_estimate` is true if the metric is based on estimated energy.
    """

    column: str
    title: str
    unit: str
    unit_size: float
    is_estimate: bool

    @classmethod
    def of(cls, values: pl.Series, energy_is_estimate: bool) -> "Metric":
        """Return the metric for a column, in a unit that suits the median of its values."""
        typical = values.cast(pl.Float64).abs().to_frame().median().item()
        return cls.for_typical_value(values.name, typical, energy_is_estimate)

    @classmethod
    def for_typical_value(
        cls, column: str, typical: float | None, energy_is_estimate: bool
    ) -> "Metric":
        """Return the metric for a column, in a unit that suits the magnitude `typical`.

        `typical` is in the column's own unit, and must not be negative or NaN. None or 0 counts as
        1.
        """
        suffix = next(filter(column.endswith, _UNITS), "")
        units = _UNITS.get(suffix, (("", 1, 0),))
        unit, size, _ = [each for each in units if each[2] <= (typical or 1)][-1]
        is_estimate = energy_is_estimate and is_from_energy(column)
        # A name's own unit would contradict a scaled one, as in "mpi_seconds (ms)".
        name = column.removesuffix(f"_{suffix}") if size != 1 else column
        return cls(column, TITLES.get(column, name), unit, size, is_estimate)

    @property
    def label(self) -> str:
        """The title with its unit, such as "Energy (J, estimate)", for an axis or a heading."""
        remarks = [self.unit] * bool(self.unit) + ["estimate"] * self.is_estimate
        return f"{self.title} ({', '.join(remarks)})" if remarks else self.title

    @property
    def name(self) -> str:
        """The title without a unit, such as "Energy (estimate)", for labelling a ratio."""
        return self.title + " (estimate)" * self.is_estimate

    def scaled(self, estimate: Estimate) -> Estimate:
        """Convert a value and its interval from the column's unit to the display unit."""
        return estimate.times(1 / self.unit_size)

    def format(self, estimate: Estimate) -> str:
        """Format a value and its interval in the display unit, such as "2 Wh (1.9 to 2.1)".

        `estimate` is in the column's own unit. The text starts with "an estimated" only if the
        metric is based on energy that was estimated instead of measured.
        """
        value, _, interval = str(self.scaled(estimate)).partition(" ")
        words = ["an estimated"] * self.is_estimate + [value, self.unit, interval]
        return " ".join(filter(None, words))


def is_from_energy(column: str) -> bool:
    """Return whether a column is an energy or is derived from one."""
    return any(word in column for word in _ENERGY_NAME_PARTS)


def bounds_of(column: str) -> tuple[float, float]:
    """Return a column's possible range: 0 to 1 for a measured fraction, and otherwise unbounded."""
    is_fraction = column.endswith(_FRACTION_SUFFIXES) and not is_setting(column)
    return (0.0, 1.0) if is_fraction else (-math.inf, math.inf)


def format_amount(column: str, amount: float, energy_is_estimate: bool) -> str:
    """Format a value of a column with a unit that suits it, such as "2 Wh".

    If `energy_is_estimate` and the column is based on energy, the text starts with "an estimated".
    """
    return Metric.for_typical_value(column, amount, energy_is_estimate).format(Estimate(amount))


@dataclass(frozen=True)
class Tariff:
    """The CO₂ emission and the price of a kilowatt-hour, as the user gave them.

    The price is in the user's own currency.
    """

    carbon_grams_per_kwh: float | None = None
    price_per_kwh: float | None = None

    def per_joule(self) -> dict[str, float]:
        """Return the given rates per joule, keyed by their columns `carbon_grams` and `cost`."""
        rates = {"carbon_grams": self.carbon_grams_per_kwh, "cost": self.price_per_kwh}
        return {name: rate / JOULES_PER_KWH for name, rate in rates.items() if rate is not None}

    def describe(self) -> str:
        """Return the rates as a phrase, such as "250 g of CO₂ per kWh", or "" if none is given."""
        rates = {"{} g of CO₂": self.carbon_grams_per_kwh, "a price of {}": self.price_per_kwh}
        given = (form.format(digits(rate)) for form, rate in rates.items() if rate is not None)
        return f"{' and '.join(given)} per kWh" if self.per_joule() else ""


def seconds_covered_by(energy: str) -> pl.Expr:
    """Select the seconds that the energy column named `energy` covers.

    This is the whole job's runtime for `energy_joules`, and the solve time for any other column.
    """
    return pl.col("runtime_seconds" if energy == "energy_joules" else "solve_seconds")


def with_derived_metrics(jobs: pl.DataFrame, tariff: Tariff) -> pl.DataFrame:
    """Add Gflop/s, Gflop/s per watt, energy × delay, and the tariff's CO₂ and cost to each job.

    The columns that start with `job_`, the CO₂ and the cost use the whole job's energy and runtime.
    The others use the solve's. Each is computed from the job's own row, so it means the same in
    every table, and is null where a value that it needs is unknown.
    """
    gigaflop = pl.when(pl.col("solver").is_not_null()).then(GIGAFLOP_OF_A_SOLVE)
    solve_joules, job_joules = pl.col("solve_energy_joules"), pl.col("energy_joules")
    return jobs.with_columns(
        gflops=gigaflop / pl.col("solve_seconds"),
        gflops_per_watt=gigaflop / solve_joules,
        energy_delay_joule_seconds=solve_joules * pl.col("solve_seconds"),
        job_gflops_per_watt=gigaflop * pl.col("repetitions") / job_joules,
        job_energy_delay_joule_seconds=job_joules * pl.col("runtime_seconds"),
        **{name: job_joules * rate for name, rate in tariff.per_joule().items()},
    )
