from pathlib import Path

from solvemeter.solvers.resilience.disk import checkpoints_in

from support.commands import execute, in_background, wait_until
from support.jobs import reported


def test_the_report_of_a_restarted_run_says_what_it_shows():
    saved = "--checkpoint-dir saved --checkpoint-every 20"
    with in_background(f"run --size 1800 --block 9 --grid 1x3 {saved} -o run.h5") as run:
        wait_until(lambda: len(checkpoints_in(Path("saved"))) > 1)
        execute("kill-host", "host3")
        run.communicate(timeout=120)
    blocks = reported("run.h5")
    summary, timeline = blocks["Summary"], blocks["Timeline"]
    assert dict(summary.rows).items() >= {"Hosts": 2, "Restarts": 1}.items()
    assert "Only the last attempt" in timeline.text
    assert "restart" not in {text.get_text() for text in timeline.figure.legends[0].texts}
