from datetime import datetime
from itertools import product
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from solvemeter import InputError
from solvemeter.analysis.formats.text.delimited import split_lines
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.formats.text.times import parse_times

DATES = "%Y-%m-%d|%Y/%m/%d|%Y.%m.%d|%d.%m.%Y|%d-%b-%Y|%d %b %Y|%b %d, %Y|%B %d, %Y|%b %d %Y"
CLOCKS = " %H:%M:%S|T%H:%M:%S| %H:%M:%S.%f|T%H:%M:%S.%f|-%H:%M:%S| %H:%M| %I:%M:%S %p| %I:%M %p"
OTHERS = "%a %b %d %H:%M:%S %Y|%Y%m%d%H%M%S|%Y-%m-%dT%H:%M:%S%z|%Y-%m-%d %H:%M:%S.%f%z"
ROME = ZoneInfo("Europe/Rome")
MOMENTS = [
    datetime(2024, 4, 3, 0, 5, 7, 250_000, ROME),
    datetime(2023, 12, 31, 12, 59, 59, 0, ROME),
    datetime(2024, 1, 2, 19, 0, 30, 0, ROME),
]


def numbered(texts):
    return pl.DataFrame({"text": texts}).with_row_index("line", 1)


def seconds_of(texts, order=None):
    reading = ImportContext("Europe/Rome", order)
    return parse_times(numbered(texts), ["text"], Path("log"), reading)["text"].to_list()


@pytest.mark.parametrize(
    ("order", "dates"), [(None, DATES), ("dmy", "%d/%m/%Y|%d-%m-%Y"), ("mdy", "%m/%d/%Y|%m-%d-%Y")]
)
def test_every_usual_spelling_of_a_time(order, dates):
    spellings = map("".join, product(f"{dates}|%Y-%m-%d".split("|"), CLOCKS.split("|")))
    for spelling in (*spellings, *OTHERS.split("|")):
        texts = [moment.strftime(spelling) for moment in MOMENTS]
        times = (datetime.strptime(text, spelling).replace(tzinfo=ROME) for text in texts)
        assert seconds_of(texts, order) == [time.timestamp() for time in times], spelling


@pytest.mark.parametrize(
    "text",
    [
        *("10:00:00", "Apr 20 10:00", "April 2024 10:00", "2024-04-20", "20-04-24 10:00"),
        *("13/04/2024 10:00", "2024-04-20 10:61", "2024-03-31 02:30:00", "2024-04-20 10:00 XYZ"),
        *("2024-13-04 10:00", "04.20.2024 10:00", "20 Apr 2024 10:00:00:00"),
    ],
)
def test_a_time_is_never_guessed(text):
    with pytest.raises(InputError, match="cannot read"):
        seconds_of([text], "mdy")


def test_fields_with_quotes_blanks_and_a_last_separator():
    lines = numbered(['a, "b,""c""" ,d', '5" disk,NA,d,', '"open,b,d', "a,,"])
    table = split_lines(lines, ["x", "y", "z"], ",", Path("log"), ImportContext()).drop("line")
    expected = [("a", 'b,"c"', "d"), ('5" disk', None, "d"), ('"open', "b", "d"), ("a", None, None)]
    assert table.rows() == expected


@pytest.mark.parametrize(("line", "found"), [("a,b", "2"), ("a,b,c,d", "4"), ("a,b,c,d,e", "more")])
def test_a_line_with_other_fields_is_named(line, found):
    with pytest.raises(InputError, match=f"line 2: expected 3 fields, but found {found}"):
        split_lines(numbered(["a,b,c", line]), ["x", "y", "z"], ",", Path("log"), ImportContext())
