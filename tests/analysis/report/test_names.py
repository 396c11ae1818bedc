"""Users' names stay legible and harmless, in the terminal and in figures."""

import base64
import os
import re
import shutil
import warnings
from pathlib import Path

from solvemeter.analysis.report.drawing import new_figure
from solvemeter.analysis.report.export import save_figure
from solvemeter.analysis.report.fonts import missing_characters, with_drawable_text
from solvemeter.analysis.report.page import Block, Chapter, render
from solvemeter.benchmarks.cli import printing
from solvemeter.harness.storage.output import reserving

from support.commands import FIXTURES, result_of, solvemeter

NAMES = ["計算", "通信", "red\x1b[31m", os.fsdecode(b"b\xff")]


def figure_with_names():
    figure, (axes,) = new_figure()
    axes.bar(range(len(NAMES)), 1, label=NAMES[0])
    axes.set_xticks(range(len(NAMES)), NAMES)
    axes.legend()
    return figure


def test_a_page_leaves_names_that_matplotlib_cannot_draw_to_the_browser():
    with warnings.catch_warnings(action="error"):
        page = render([Chapter("", blocks=[Block("", figure=figure_with_names())])])
    drawing = base64.b64decode(
        re.search(r'src="data:image/svg\+xml;base64,(.*?)"', page)[1]
    ).decode()
    assert all(name in drawing for name in ("計算", "通信", r"red\x1b[31m", r"b\udcff"))


def test_a_saved_figure_has_no_missing_glyphs_and_keeps_names_apart():
    figure = figure_with_names()
    assert missing_characters(figure) >= set("計算")
    labels = with_drawable_text(figure).axes[0].get_xticklabels()
    assert labels[0].get_text() in ("計算", r"\u8a08\u7b97")
    for name in ("names.png", "names.pdf"):
        with warnings.catch_warnings(action="error"), reserving(Path(name), False) as output:
            save_figure(figure, output)


def test_control_characters_do_not_reach_the_terminal(capsys):
    text = "計\x1b[2J\x9b\r"
    printing.note(text)
    printing.fail(text)
    printing.print_facts([(text, text)])
    printing.print_section([text], [[text]], text, stderr=False)
    printing.print_plain_table([text], [[text]])
    printed = "".join(capsys.readouterr())
    assert printed.count(r"計\x1b[2J\x9b\r") == 9
    assert printed.replace("\n", "").isprintable()


def test_a_file_whose_name_is_not_utf_8_is_listed_and_reported():
    path = shutil.copy(FIXTURES / "run-v1.h5", f"{NAMES[3]}\n.h5")
    (job,) = result_of("history -j", path, path)
    assert job["name"] == "b\\udcff\n.h5"
    assert len(result_of("table", path)) == 1
    assert solvemeter("report", path).stderr == ""
