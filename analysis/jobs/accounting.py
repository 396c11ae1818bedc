"""Reading an accounting directory, and archiving the shares that nodes have published there.

The archive is a series of datasets, each with the tables `jobs` and `shares`. All shares of a job
are in one dataset. Readers also add in the shares that are not yet archived, so they are up to date
whether or not the collector has run.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import polars as pl

from solvemeter.analysis.jobs.dataset import (
    Dataset,
    job_columns,
    read_dataset,
    read_jobs,
    save_dataset,
)
from solvemeter.analysis.jobs.from_shares import (
    BEGAN,
    NODE_INPUTS,
    combine_shares,
    jobs_of_shares,
    nodes_of_shares,
    share_frame,
)
from solvemeter.analysis.jobs.schema import START, Row, job_frame, with_columns_present
from solvemeter.errors import InputError
from solvemeter.harness.accounting import directory as files
from solvemeter.harness.accounting.shares import Share
from solvemeter.harness.storage.output import creating

#: A dataset of the archive takes no new jobs once it has this many shares.
SHARES_PER_DATASET = 100_000
# A node that has published nothing for this long is taken to have crashed.
_SILENT_SECONDS = 5 * files.LONGEST_PUBLISHING_SECONDS
# The clocks of the nodes and of the file server may differ by this much.
_CLOCK_ERROR_SECONDS = 3600
#: Shares with the same key are kept in the same dataset.
_KEY = pl.coalesce("job_id", pl.format("{} {}", "node", pl.col(START).cast(pl.Int64)))


class AccountingDirectory:
    """The contents of an accounting directory, as they are when the object is created.

    `finished_files` maps each published file that will not change again to the ids of its jobs.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.finished_files: dict[Path, set[str | None]] = {}
        # The collector archives a file before it deletes it, so the archive is read last.
        incoming = share_frame(list(self._read_incoming()))
        self._datasets = sorted(path.glob("jobs-??????.h5"))
        if not self._datasets and not (path / files.INCOMING).is_dir() and any(path.glob("[!.]*")):
            raise InputError(f"{path} is not an accounting directory; name the files in it")
        # For each dataset with newer shares, these are all shares of the jobs concerned. New jobs
        # belong to the last dataset, which may not exist yet.
        self._changes = self._assign(incoming) if len(incoming) else {}

    def job_columns(self) -> list[str]:
        """Return the names of the job table's columns that have a value."""
        recent = (jobs_of_shares(shares) for shares in self._changes.values())
        filled = (column.name for jobs in recent for column in jobs if column.count())
        return list(dict.fromkeys(chain(*map(job_columns, self._datasets), filled)))

    def read_jobs(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return the given columns of all jobs, which must include `job_id`."""
        frames = [with_columns_present(pl.DataFrame(), *columns)]
        for path in self._datasets:
            frames.append(self._without_changed(path, read_jobs([path], columns), pl.col("job_id")))
        for shares in self._changes.values():
            frames.append(with_columns_present(jobs_of_shares(shares), *columns).select(columns))
        return pl.concat(frames, how="diagonal_relaxed")

    def read_nodes(self) -> pl.DataFrame:
        """Return each node's energy, with what its jobs and its idle rest got of it."""
        frames = [share_frame([]), *self._changes.values()]
        for path in self._datasets:
            frames.append(self._without_changed(path, _shares_in(path, NODE_INPUTS), _KEY))
        return nodes_of_shares(pl.concat(frame.select(NODE_INPUTS) for frame in frames))

    def changed_jobs(self) -> list[Row]:
        """Return the jobs that have shares outside the archive, with each id's runs in order."""
        return [job for each in self._changes.values() for job in jobs_of_shares(each).to_dicts()]

    def amend_last_runs(self, rows: Sequence[Row]) -> None:
        """Give the last run of changed jobs what their scheduler says of them after their end.

        Each row has a `job_id`, and its `status`, `exit_code`, `name` and number of `nodes`.
        """
        names = "status", "exit_code", "name", "nodes"
        table = with_columns_present(job_frame(rows), "job_id", *names)
        for path, shares in self._changes.items():
            last_runs = jobs_of_shares(shares).group_by("job_id").agg(since=pl.max(START))
            told = shares.join(last_runs.join(table, "job_id"), "job_id", "left", suffix="_told")
            values = {name: pl.coalesce(f"{name}_told", name) for name in names}
            values["name"] = pl.coalesce("name", "name_told")
            values["nodes"] = pl.max_horizontal("nodes_told", "nodes")  # A job may have shrunk.
            is_told = pl.col(BEGAN) >= pl.col("since")
            self._changes[path] = told.with_columns(
                pl.when(is_told).then(value).otherwise(name).alias(name)
                for name, value in values.items()
            ).select(shares.columns)

    def archive(self) -> None:
        """Write the changes into the archive. Doing so twice does no harm."""
        for path, changed in self._changes.items():
            kept = [self._without_changed(path, _shares_in(path), _KEY)] if path.exists() else []
            shares = combine_shares([changed, *kept])
            tables = {"jobs": jobs_of_shares(shares), "shares": shares}
            with creating([path], force=True) as (temporary,):
                save_dataset(temporary, Dataset("accounting", "UTC", tables))

    def _read_incoming(self) -> Iterator[Share]:
        """Yield the published shares. Those of a node that has stopped sampling them are cut."""
        for path in files.incoming_files(self._path):
            with suppress(FileNotFoundError):
                shares = files.read_shares(path)
                published = max((share.end_unix_seconds for share in shares), default=0)
                if path.suffix == files.FINAL_SUFFIX or published < time.time() - _SILENT_SECONDS:
                    self.finished_files[path] = {share.job_id for share in shares}
                    for share in shares:
                        share.state = "cut" if share.state == "running" else share.state
                yield from shares

    def _assign(self, incoming: pl.DataFrame) -> dict[Path, pl.DataFrame]:
        """Sort new shares by the dataset that has their job, and add that job's archived shares."""
        changes, since = {}, incoming.select(pl.min(BEGAN)).item() - _CLOCK_ERROR_SECONDS
        count = 0
        for path in reversed(self._datasets):
            is_last = path == self._datasets[-1]
            if not is_last and path.stat().st_mtime < since:
                continue
            keys = _shares_in(path, ["node", "job_id", START]).select(_KEY).to_series()
            count = len(keys) if is_last else count
            if len(known := incoming.filter(_KEY.is_in(keys.implode()))):
                is_changed = _KEY.is_in(known.select(_KEY).to_series().implode())
                changes[path] = combine_shares([_shares_in(path).filter(is_changed), known])
                incoming = incoming.filter(~is_changed)
        if len(incoming):
            number = int(self._datasets[-1].stem[-6:]) if self._datasets else 0
            number += not 0 < count < SHARES_PER_DATASET
            path = self._path / f"jobs-{number:06}.h5"
            changes[path] = combine_shares([incoming, changes.get(path, incoming.clear())])
        return changes

    def _without_changed(self, path: Path, rows: pl.DataFrame, key: pl.Expr) -> pl.DataFrame:
        """Drop the rows of a dataset's table for which there are newer shares."""
        if path not in self._changes:
            return rows
        return rows.filter(~key.is_in(self._changes[path].select(_KEY).to_series().implode()))


def _shares_in(path: Path, columns: Sequence[str] | None = None) -> pl.DataFrame:
    """Read a dataset's shares, with nulls in the columns that it does not store."""
    stored = read_dataset(path, ["shares"], columns)["shares"]
    return pl.concat([share_frame([]), stored], how="diagonal_relaxed")
