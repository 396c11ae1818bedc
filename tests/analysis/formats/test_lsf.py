"""LSF's reports as sites have them."""

from pathlib import Path

import pytest

from support.commands import refusal
from support.logs import imported, rows_of


def report(subject, ending=""):
    return f"""converged
{"-" * 60}
Sender: LSF System <lsfadmin@b1>
Subject: Job 12[3]: <heat> in cluster <c1> {subject}

Job was executed on host(s) <1*b1>, in queue <batch>, as user <u1> in cluster <c1>
                            <42*n1>
Started at Mon Mar  4 09:05:00 2024
Terminated at Mon Mar  4 09:35:00 2024

{ending}
The output (if any) is above this job summary.
"""


@pytest.mark.parametrize(
    ("subject", "expected"), [("Done", ("completed", 0)), ("Exited", ("failed", None))]
)
def test_a_report_without_an_ending_or_usage(subject, expected):
    jobs, _ = imported("lsf", report(subject), report(subject))
    columns = "status exit_code processors runtime_seconds cpu_seconds"
    assert rows_of(jobs, columns) == [(*expected, 43, 1800, None)]


@pytest.mark.parametrize(("energy", "joules"), [("0.5 kWh", 1.8e6), ("- kWh", None)])
def test_a_placeholder_for_the_energy_is_not_zero(energy, joules):
    jobs, _ = imported("lsf", report("Done", f"    Energy Consumption : {energy}"))
    assert rows_of(jobs, "energy_joules") == [(joules,)]


@pytest.mark.parametrize(
    ("status", "reasons"),
    [
        ("cancelled", "OWNER ADMIN FORCE_OWNER FORCE_ADMIN BUCKET_KILL ORPHAN_SYSTEM"),
        ("timeout", "RUNLIMIT DEADLINE"),
        ("requeued", "REQUEUE_OWNER REQUEUE_ADMIN"),
        ("failed", "MEMLIMIT CPULIMIT PREEMPT CWD_NOTEXIST EXTERNAL_SIGNAL"),
    ],
)
def test_each_reason_for_a_termination(status, reasons):
    for reason in reasons.split():
        log = report("Exited", f"TERM_{reason}: job killed.\nExited with exit code 130.")
        assert rows_of(imported("lsf", log)[0], "status exit_code") == [(status, 130)]


@pytest.mark.parametrize("signal", ["Killed", "9"])
def test_a_signal_is_in_the_exit_code(signal):
    log = report("Exited", f"Exited with signal termination: {signal}.")
    assert imported("lsf", log)[0]["exit_code"].to_list() == [137]


def test_a_mail_program_may_have_put_in_spaces_that_do_not_break():
    mailed = report("Done").replace(" ", "\N{NO-BREAK SPACE}")
    assert imported("lsf", mailed)[0].equals(imported("lsf", report("Done"))[0])


def test_a_file_of_another_kind_is_refused_after_a_malformed_report_was_skipped():
    Path("a.out").write_text(report("Done") + report("cut short"))
    Path("b.out").write_text("converged\n")
    assert "b.out is not an LSF" in refusal("import lsf --skip-malformed -o jobs.h5 a.out b.out")
