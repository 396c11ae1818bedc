"""The figures that jobs are compared by, each in a unit that suits its values."""

import math
from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.formatting import is_setting
from solvemeter.analysis.jobs.schema import GIGAFLOP_OF_A_SOLVE, JOULES_PER_KWH
from solvemeter.analysis.uncertainty import Estimate, digits

#: By the ending of a column's name: each unit, its size, and the least value that it is used for.
_UNITS = {
    "joule_seconds": (("J·s", 1, 0), ("kJ·s", 1e3, 1e4), ("MJ·s", 1e6, 1e7), ("GJ·s", 1e9, 1e10)),
    "seconds": (("ms", 1e-3, 0), ("s", 1, 0.05), ("h", 3600, 36_000)),
    "joules": (("mJ", 1e-3, 0), ("J", 1, 0.1), ("Wh", 3600, 3600), ("kWh", 3.6e6, 3.6e6)),
    "watts": (("W", 1, 0), ("kW", 1e3, 1e4)),
    "grams": (("mg", 1e-3, 0), ("g", 1, 0.1), ("kg", 1e3, 1e3)),
}
_TITLES = {
    **{"solve_seconds": "Solve time", "runtime_seconds": "Runtime", "gflops": "Gflop/s"},
    **{"solve_energy_joules": "Solve energy", "energy_joules": "Energy"},
    **{"mean_power_watts": "Mean power", "peak_power_watts": "Peak power"},
    **{"gflops_per_watt": "Gflop/s per watt", "energy_delay_joule_seconds": "Energy × delay"},
    "job_gflops_per_watt": "Whole job's Gflop/s per watt",
    "job_energy_delay_joule_seconds": "Whole job's energy × delay",
    **{"carbon_grams": "CO₂", "cost": "Cost"},
}
#: The figures that `with_derived_metrics` works out from a solve's energy, and from a whole job's.
FROM_SOLVE_ENERGY = ("gflops_per_watt", "energy_delay_joule_seconds")
FROM_JOB_ENERGY = ("job_gflops_per_watt", "job_energy_delay_joule_seconds")
CHARGES = ("carbon_grams", "cost")
_SHARE_ENDINGS = ("_efficiency", "load_balance", "_share")
_FROM_ENERGY = ("joule", "per_watt", "carbon_grams", "cost")


@dataclass(frozen=True)
class Metric:
    """One `unit` is `unit_size` of what its column counts."""

    column: str
    title: str
    unit: str
    unit_size: float
    is_estimate: bool

    @classmethod
    def of(cls, values: pl.Series, energy_is_estimate: bool) -> "Metric":
        typical = values.cast(pl.Float64).abs().to_frame().median().item()
        return cls.suiting(values.name, typical, energy_is_estimate)

    @classmethod
    def suiting(cls, column: str, typical: float | None, energy_is_estimate: bool) -> "Metric":
        units = next((u for end, u in _UNITS.items() if column.endswith(end)), (("", 1, 0),))
        unit, size, _ = [each for each in units if each[2] <= (typical or 1)][-1]
        is_estimate = energy_is_estimate and any(word in column for word in _FROM_ENERGY)
        return cls(column, _TITLES.get(column, column), unit, size, is_estimate)

    @property
    def label(self) -> str:
        remarks = [self.unit] * bool(self.unit) + ["estimate"] * self.is_estimate
        return f"{self.title} ({', '.join(remarks)})" if remarks else self.title

    @property
    def name(self) -> str:
        """Where a ratio leaves it no unit."""
        return self.title + " (estimate)" * self.is_estimate

    def scaled(self, estimate: Estimate) -> Estimate:
        return estimate.times(1 / self.unit_size)

    def spell(self, estimate: Estimate) -> str:
        value, _, interval = str(self.scaled(estimate)).partition(" ")
        words = ["an estimated"] * self.is_estimate + [value, self.unit, interval]
        return " ".join(filter(None, words))


def bounds_of(column: str) -> tuple[float, float]:
    """Return the least and the most that a column's values can be."""
    is_share = column.endswith(_SHARE_ENDINGS) and not is_setting(column)
    return (0.0, 1.0) if is_share else (-math.inf, math.inf)


def spell_amount(column: str, amount: float, energy_is_estimate: bool) -> str:
    return Metric.suiting(column, amount, energy_is_estimate).spell(Estimate(amount))


@dataclass(frozen=True)
class Tariff:
    """The user's own figures for a kilowatt-hour. The price is in the user's currency."""

    carbon_grams_per_kwh: float | None = None
    price_per_kwh: float | None = None

    def per_joule(self) -> dict[str, float]:
        rates = {"carbon_grams": self.carbon_grams_per_kwh, "cost": self.price_per_kwh}
        return {name: rate / JOULES_PER_KWH for name, rate in rates.items() if rate is not None}

    def describe(self) -> str:
        rates = {"g of CO₂": self.carbon_grams_per_kwh, "in money": self.price_per_kwh}
        given = (f"{digits(rate)} {unit}" for unit, rate in rates.items() if rate is not None)
        return f"{' and '.join(given)} a kWh" if self.per_joule() else ""


def seconds_covered_by(energy: str) -> pl.Expr:
    return pl.col("runtime_seconds" if energy == "energy_joules" else "solve_seconds")


def with_derived_metrics(jobs: pl.DataFrame, tariff: Tariff) -> pl.DataFrame:
    """Add the rates and products. Each rests on the job's own row alone, and has one meaning.

    A figure of the solve is unknown where the solve's energy is. A tariff covers the whole job.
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
