"""Plain `sacct`, which cuts text to its column and lets numbers overflow theirs."""

import pytest

from solvemeter.errors import InputError

from support.logs import account, imported, rows_of

WIDTHS = {"JobID": -12, "JobIDRaw": -12, "ConsumedEnergyRaw": 17, "UID": 6}
NEVER_CUT = ("ConsumedEnergyRaw", "Elapsed", "UID", "AllocCPUS")


def plain(columns, *records):
    """Return records as sacct prints them. Their fields are given with a bar between them."""
    names, lines = columns.split(), []
    widths = [WIDTHS.get(name, 10) for name in names]
    for fields in (names, ["-" * abs(w) for w in widths], *(r.split("|") for r in records)):
        line = ""
        for name, width, text in zip(names, widths, fields, strict=True):
            if len(text) > abs(width) and name not in NEVER_CUT:
                text = text[: abs(width) - 1] + "+"
            line += f"{text.ljust(-width).rjust(width)} "
        lines.append(f"{line}\n")
    return "".join(lines)


@pytest.mark.parametrize("job", ["31000007_12", "31000007_123", "310000071+10"])
@pytest.mark.parametrize(
    ("column", "of_job", "of_steps"),
    [("Partition", "main", ""), ("JobName", "heat", "batch"), ("Account", "p1", "p1")],
)
def test_steps_whose_ids_are_cut_before_the_point_are_dropped(job, column, of_job, of_steps):
    steps = (f"{job}.{step}|{of_steps}|FAILED" for step in ("batch", "0"))
    jobs, _ = imported("sacct", plain(f"JobID {column} State", f"{job}|{of_job}|COMPLETED", *steps))
    assert rows_of(jobs, "job_id status") == [(job, "completed")]
    assert account() == (3, 1, 0, 2)


def test_jobs_whose_ids_are_cut_to_the_same_text_stay_apart():
    log = plain(
        "JobID Partition State",
        "31000007_100|main|FAILED",
        "31000007_1000|main|COMPLETED",
        "31000007_1000.batch||COMPLETED",
        "31000007_1001|main|COMPLETED",
        "31000007_[1002-2000]|main|PENDING",
    )
    jobs, notes = imported("sacct", log)
    ids = ["31000007_100", "31000007_10+", "31000007_10+#2", "31000007_[1+"]
    assert jobs["job_id"].to_list() == ids
    assert "jobid ends in +" in notes[0]
    for dumps in ([log, log], [log + log]):
        with pytest.raises(InputError, match="cannot be matched with those of an earlier dump"):
            imported("sacct", *dumps)


def test_a_cut_id_is_mended_by_the_raw_id_or_refused_if_it_may_be_a_step():
    log = plain("JobID JobIDRaw", "31000007_1000|31000950", "31000007_1000.0|31000950.0")
    assert imported("sacct", log)[0]["job_id"].to_list() == ["31000950"]
    with pytest.raises(InputError, match=r"line 4: .* may be a job or a step"):
        imported("sacct", plain("JobID", "31000007_1000", "31000007_1001"))


def test_numbers_wider_than_their_columns_push_the_others_aside():
    log = plain(
        "JobID UID ConsumedEnergyRaw Elapsed JobName AllocCPUS",
        f"1|1234567890|{2**64 - 9000}|12-00:00:01|é b|16",
        "2|500|7000|00:00:10|c|8",
    )
    assert rows_of(
        imported("sacct", log)[0], "user energy_joules runtime_seconds name processors"
    ) == [("1234567890", None, 12 * 86400 + 1, "é b", 16), ("500", 7000, 10, "c", 8)]
    with pytest.raises(InputError, match="is not aligned with the columns"):
        imported("sacct", log.replace("   500", "    500"))


def test_amounts_that_are_cut_are_unknown_but_a_time_limit_keeps_its_minutes():
    log = plain("JobID Timelimit TotalCPU", "1|14-00:30:00|12-01:02:03", "2|Partition_Limit|01:00")
    rows = rows_of(imported("sacct", log)[0], "requested_seconds cpu_seconds")
    assert rows == [(14 * 86400 + 1800, None), (None, 60)]
