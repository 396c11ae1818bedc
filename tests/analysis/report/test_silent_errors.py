import polars as pl

from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.analysis.report.silent_errors import silent_error_chapters

from support.jobs import JOB


def test_failed_jobs_count_in_the_shares_and_have_no_cost():
    job = JOB | {"flips": "1", "solve_energy_joules": 1.0}
    jobs = job_frame([job | {"status": "failed" if n == 3 else "passed"} for n in range(4)])
    flips = pl.DataFrame(
        {
            "job": range(4),
            "outcome": ["harmless", "repaired", "repaired", "failed"],
            "cost_seconds": [0, 1, 3, None],
            "cost_joules": [0, 10, 30, None],
        }
    )
    (chapter,) = silent_error_chapters("jobs", jobs.with_row_index("job").cast({"job": int}), flips)
    rows = [[row[1], *(cell and cell.value for cell in row[3:])] for row in chapter.blocks[0].rows]
    assert rows == [
        ["harmless", 25, 0, 0],
        ["repaired", 50, 2, 20],
        ["rolled back", 0, None, None],
        ["failed", 25, None, None],
    ]
