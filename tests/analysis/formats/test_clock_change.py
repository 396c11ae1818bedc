"""Logs in local time, on the night when the clocks go back."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from support.logs import imported, rows_of

ZONE, CHANGE = "Europe/Rome", 1_729_990_800
TIMES = "submit_unix_seconds start_unix_seconds end_unix_seconds"


def log_of(file_format, times):
    moments = [datetime.fromtimestamp(time, ZoneInfo(ZONE)) for time in times]
    spelling = "%Y-%m-%dT%H:%M:%S" if file_format in ("sacct", "netbatch") else "%a %b %d %T %Y"
    (submit, start, end), run = (m.strftime(spelling) for m in moments), times[2] - times[1]
    return {
        "sacct": f"JobID|State|Submit|Start|End|Elapsed\n1|FAILED|{submit}|{start}|{end}|{run}\n",
        "pbs": f"Job Id: 1.s\n job_state = F\n ctime = {submit}\n stime = {start}\n"
        f" obittime = {end}\n resources_used.walltime = {run}\n",
        "lsf": f"Subject: Job 1: <a> Done\nJob <a> was submitted from <h> at {submit}\n"
        f"Started at {start}\nTerminated at {end}\n Run time : {run} sec.\n",
        "netbatch": f"1,g,u,c,{submit},{start},{end},0,0,{run},1,1,1,1,m,1,{submit},1,1\n",
    }[file_format]


@pytest.mark.parametrize("file_format", ["sacct", "pbs", "lsf", "netbatch"])
@pytest.mark.parametrize(
    "minutes", [(-15, -10, 10), (-5, 15, 75), (-150, -140, 40), (-99, -90, -5)]
)
def test_a_time_is_the_one_that_fits_the_order_and_the_run_time(file_format, minutes):
    times = tuple(CHANGE + 60 * minute for minute in minutes)
    jobs, notes = imported(file_format, log_of(file_format, times), time_zone=ZONE)
    assert rows_of(jobs, TIMES) == [times]
    assert not any("repeated hour" in note for note in notes)


def test_a_job_that_fits_both_ways_is_named():
    times = CHANGE + 60, CHANGE + 120, CHANGE + 180
    jobs, notes = imported("sacct", log_of("sacct", times), time_zone=ZONE)
    assert rows_of(jobs, "start_unix_seconds flags") == [(CHANGE + 120 - 3600, "time-ambiguous")]
    assert notes[0].endswith("the earlier is taken: 1 (1)")


def test_a_time_with_its_offset_is_left_alone_and_disorder_is_named():
    log = "JobID|State|Submit|Start\n1|FAILED|2024-10-27T02:50:00+02:00|2024-10-27T02:10:00+02:00\n"
    jobs, notes = imported("sacct", log, time_zone=ZONE)
    assert rows_of(jobs, "start_unix_seconds wait_seconds") == [(CHANGE - 3000, None)]
    assert notes == ["jobs whose times are out of order in Europe/Rome: 1 (1)"]


def test_a_deletion_follows_its_submission():
    log = f"10/27/2024 02:50:00;Q;1.s;ctime={CHANGE - 600}\n10/27/2024 02:10:00;D;1.s;requestor=u\n"
    jobs, _ = imported("pbs", log, time_zone=ZONE)
    assert rows_of(jobs, "status end_unix_seconds") == [("cancelled", CHANGE + 600)]
