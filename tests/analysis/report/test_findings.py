import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from solvemeter.analysis.report.chapters import Request, build_chapters

from support.commands import FIXTURES, solvemeter
from support.jobs import dataset, reported, sweep


def curves_in(axes):
    return {bars.get_label(): bars.lines[0].get_ydata().tolist() for bars in axes.containers}


def test_a_curve_has_one_configuration_a_point_with_error_bars_and_the_ideal_line():
    noise = iter(np.repeat([0.9, 1, 1.1], 8))

    def seconds(job):
        return job["size"] / job["compute_ranks"] * job["block"] * next(noise)

    rows = sweep(seconds, 3, size=[1, 2], compute_ranks=[1, 4], block=[1, 10])
    time, rate, energy = reported(dataset(rows))["Against ranks"].figure.axes
    assert curves_in(time) == {
        f"n = {size}, block {block}": [size * block, size * block / 4]
        for size in (1, 2)
        for block in (1, 10)
    }
    (low, high) = time.containers[0].lines[2][0].get_segments()[0][:, 1]
    assert low < 0.9 < 1.1 < high
    assert time.lines[-1].get_xydata().tolist() == [[1, 1], [4, 0.25]]
    assert (rate.get_ylabel(), energy.get_ylabel()) == ("Gflop/s", "Solve energy (J)")


def test_of_too_many_curves_some_settings_are_fixed_and_named():
    rows = sweep(lambda job: 1.0, solver=["lu", "ime"], size=[1, 2], tolerance=range(9))
    block = reported(dataset(rows))["Against size"]
    assert set(curves_in(block.figure.axes[0])) == {"lu", "ime"}
    assert "these settings are fixed: unprotected" in block.text


def test_paired_costs_compare_like_with_like():
    def figures(job):
        seconds = job["block"] * (1 + (job["solver"] == "ime"))
        return seconds * (1 + job["tolerance"] / 10 + job["faults"] / 2)

    axes = {"solver": ["lu", "ime"], "tolerance": [0, 1], "faults": [0, 1], "block": [1, 10]}
    rows = [row for row in sweep(figures, 2, **axes) if row["faults"] <= row["tolerance"]]
    rows += sweep(lambda job: 0.01, block=[100], tolerance=[1])  # It has no partner.
    rows += sweep(lambda job: 99.0, block=[1], node_shared=[True])
    costs = reported(dataset([row | {"energy_measured": False} for row in rows]))["Paired costs"]
    expected = {"ime, unprotected / lu": 2, "ime, tolerance 1, 1 fault / lu": 2}
    expected |= {
        "lu, tolerance 1 / unprotected": 1.1,
        "lu, tolerance 1, 1 fault / no faults": 16 / 11,
    }
    for column in (2, 3):  # The solve's energy, and not the whole job's, keeps these ratios.
        ratios = {row[0]: row[column].value for row in costs.rows}
        assert {label: ratios[label] for label in expected} == pytest.approx(expected)
    assert costs.headings[2:] == ["Solve time", "Solve energy (estimate)"]


def test_a_ratio_that_is_only_noise_is_called_so():
    times = iter([1.0, 0.66, 0.5, 1.2, 1.4, 0.4])
    costs = reported(dataset(sweep(lambda job: next(times), 3, tolerance=[0, 1])))["Paired costs"]
    assert costs.rows[0][2].low < 1 < costs.rows[0][2].high
    assert "within the noise" in costs.finding


def test_the_cost_of_protection_is_split_into_its_parts():
    parts = {"encode_seconds": 1.0, "checkpoint_seconds": 2.0, "recover_seconds": 0.5}
    redone = iter([0.0, 6.0])

    def figures(job):
        return parts | {"redone_seconds": (lost := next(redone)), "solve_seconds": 13.5 + lost}

    block = reported(dataset(sweep(figures, 2, tolerance=[1], faults=[1])))["Cost of protection"]
    assert [mean.value for mean in block.rows[0][2:]] == [1, 2, 0.5, 3]
    assert [bar.get_width() for bar in block.figure.axes[0].patches] == pytest.approx(
        [10, 20, 5, 30]
    )
    assert "the largest part going to redone work" in block.finding


def test_the_pareto_front_is_of_one_problem_and_leaves_out_what_is_beaten():
    costs = {1000: (4.0, 200.0), 2000: (2.0, 300.0), 2500: (2.5, 350.0), 3000: (1.0, 500.0)}

    def figures(job):
        seconds, joules = (job["size"] * each for each in costs[job["cpu_frequency_mhz"]])
        return {"solve_seconds": seconds, "solve_energy_joules": joules}

    blocks = reported(dataset(sweep(figures, size=[1, 2], cpu_frequency_mhz=map(float, costs))))
    front = [(row[0], row[2]) for row in blocks["Energy against time"].rows]
    assert front == [(f"n = {n}", f"{mhz} MHz") for n in (2, 1) for mhz in (3000, 2000, 1000)]
    assert "Against frequency" in blocks


def test_the_slow_node_and_the_hungry_one_are_named_and_hosts_have_their_own_labels():
    names = [f"compute-node-of-a-long-name-{number}" for number in range(6)]
    random, rows, nodes = np.random.default_rng(0), [], []
    for job in range(24):
        hosts = random.choice(names, 3, replace=False).tolist()
        rows += sweep(lambda job: 1.0, size=[1 + job % 2], hosts=[",".join(hosts)])
        for host in hosts:
            seconds, watts = random.normal(1 + job % 2, 0.02, 2) * (1, 200)
            figures = {"computing_seconds": seconds * (1.3 if host == names[2] else 1)}
            figures["mean_power_watts"] = watts * (1.2 if host == names[4] else 1)
            nodes.append({"job": job, "node": host, "ranks": 2, "compute_ranks": 2} | figures)
    blocks = reported(dataset(rows, nodes=nodes), splits=["hosts"])
    slow, hungry = blocks["By node"].finding.splitlines()
    assert [[name for name in names if name in text] for text in (slow, hungry)] == [
        [names[2]],
        [names[4]],
    ]
    assert ("times as long" in slow, "times the power" in hungry) == (True, True)
    labels = blocks["By hosts"].figure.axes[0].get_xticklabels()
    assert [label.get_text()[-1] for label in labels] == list("012345")


@pytest.mark.parametrize(("moment", "is_said"), [(None, True), ("0.5", True), ("spread", False)])
def test_a_fault_on_a_checkpoint_is_pointed_out(moment, is_said):
    rows = sweep(lambda job: 1.0, tolerance=[1], faults=[1], fault_moment=[moment])
    (chapter,) = build_chapters([dataset(rows)], Request())
    assert any("occurred at a checkpoint" in note for note in chapter.notes) == is_said


def test_units_suit_the_values_and_where_chooses_the_jobs():
    rows = sweep(
        lambda job: {"solve_seconds": 0.1, "energy_joules": 39.0 * job["size"]}, size=[1, 1000]
    )
    for size, expected in (("1", ["Energy (J)", 1, 39]), ("1000", ["Energy (Wh)", 1, 39 / 3.6])):
        statistics = reported(dataset(rows), where=[("size", size)])["Statistics"]
        assert statistics.rows[0][:3] == pytest.approx(expected)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
@pytest.mark.slow
def test_in_a_browser_it_opens_with_findings_and_fits_a_laptop_and_a_phone_with_no_network():
    rows = sweep(
        lambda job: job["size"] / 7, 2, solver=["lu", "ime"], size=[10, 20], tolerance=[0, 1]
    )
    solvemeter("report --price 0.3 --by solver", dataset(rows), FIXTURES / "run-v1.h5")
    address = Path("report.html").absolute().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (1280, 375):
            page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.goto(address)
            assert [url for url in requests if not url.startswith("data:")] == [address]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            finding = page.locator(".findings p").first
            assert "At the largest size" in finding.inner_text()
            assert finding.bounding_box()["y"] < page.locator("img").first.bounding_box()["y"]
            for link in page.locator(".findings a").all():
                heading = page.locator(link.get_attribute("href"))
                assert heading.inner_text() == link.get_attribute("aria-label")
            # Text of 9 points, drawn at 140 dots an inch, must still be 8 pixels high.
            scales = page.eval_on_selector_all(
                "img", "all => all.map(i => i.width / i.naturalWidth)"
            )
            assert min(filter(None, scales)) * 9 / 72 * 140 > 8


def test_the_headlines_on_protection_agree_with_the_medians_of_a_noisy_campaign():
    times = iter([1.01, 3.03, 1.02, 2.9, 5.5, 3.1])

    def figures(job):
        parts = dict.fromkeys(("checkpoint_seconds", "recover_seconds", "redone_seconds"), 0.0)
        return parts | {"encode_seconds": 0.7 * job["tolerance"], "solve_seconds": next(times)}

    blocks = reported(dataset(sweep(figures, 3, tolerance=[0, 1])))
    plain, protected = (row[2].value for row in blocks["Configurations"].rows)
    for title, column in (("Paired costs", 2), ("Cost of protection", -1)):
        assert blocks[title].rows[0][column].value == pytest.approx(protected / plain)
        assert " 2.97 (" in blocks[title].finding
    assert "+197%" in blocks["Cost of protection"].finding


def test_the_quickest_configuration_is_named_though_its_curve_is_not_drawn():
    rows = sweep(
        lambda job: 1.5 if job["tolerance"] == 4 else 2.5,
        size=[1, 2],
        tolerance=range(9),
        solver=["lu", "ime"],
    )
    finding = reported(dataset(rows))["Against size"].finding
    assert "tolerance 4, for which the median solve time is 1.5 s" in finding
