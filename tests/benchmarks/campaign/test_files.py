"""What a campaign's file may hold: its command's signs, its exclusions, and the limits of TOML."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import InputError
from solvemeter.benchmarks.campaign import campaign as campaign_module
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.submitter import Submitter
from solvemeter.benchmarks.campaign.sweep import without_excluded
from solvemeter.benchmarks.campaign.toml_file import read_toml
from solvemeter.benchmarks.campaign.user_command import words_of

from support.campaigns import write_campaign


def with_command(command):
    return write_campaign(f"command = {json.dumps(command)}")


@pytest.mark.parametrize(
    "rest",
    [
        *(">x", ">>x", "<x", "2>x", "&>x", "2>&1", "a>x", "> x", "<<<a", "'a'>x", '"it\'s" >x'),
        *("a; b", "a;b", "a&&b", "a||b", "a|b", "a &", "`b`", "$(b)", "$HOME", "${{HOME}}", "~/x"),
    ],
)
def test_unquoted_signs_of_the_shell_are_refused(rest):
    with pytest.raises(InputError, match=r"sweep.toml: the command has .* no shell runs it"):
        Campaign(with_command(f"echo {rest}"))


@pytest.mark.parametrize(
    ("rest", "word"),
    [
        *(
            ("'>x'", ">x"),
            ("'|'", "|"),
            ('"a; b"', "a; b"),
            (r"\;", ";"),
            ("--if='a<b'", "--if=a<b"),
        ),
        *((r'"a\">b"', 'a">b'), ("'$HOME'", "$HOME"), ("a~", "a~"), ("5$", "5$")),
    ],
)
def test_quoted_signs_stay_text(rest, word):
    (job,) = Campaign(with_command(f"echo {rest}")).jobs
    assert words_of(job.command, {}, []) == ["echo", word]


def test_a_campaign_that_ran_with_such_signs_opens_but_runs_no_more_jobs(monkeypatch):
    path = write_campaign("command = 'echo >x'\nrepetitions = 2")
    with monkeypatch.context() as patch:
        patch.setattr(campaign_module, "require_no_shell_syntax", lambda command: None)
        stored = Campaign(path)
    with stored.journal.locked():
        attempt = stored.journal.next_attempt(stored.jobs[0].name)
        stored.journal.close(stored.journal.begin(attempt, "local", None), "completed")
    campaign = Campaign(path)
    assert [campaign.status_of(job) for job in campaign.jobs] == ["completed", "planned"]
    with pytest.raises(InputError, match="no shell runs it"):
        Submitter(campaign, print, print).run((), wait=False)


VALUES = st.sampled_from([0, 1, 2, None])
KEYS = ("size", "tolerance", "faults")


@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys(KEYS, VALUES))),
    st.lists(st.dictionaries(st.sampled_from(KEYS), st.lists(VALUES, min_size=1), min_size=1)),
)
def test_a_point_is_excluded_if_it_matches_every_key_of_some_rule(points, rules):
    def matches(point, key, values):
        follows_tolerance = key == "faults" and point[key] is None
        return point[key] in values or (follows_tolerance and point["tolerance"] in values)

    expected = [
        point
        for point in points
        if not any(all(matches(point, *item) for item in rule.items()) for rule in rules)
    ]
    assert without_excluded(points, rules) == expected


def test_a_point_is_not_compared_with_each_rule():
    reads = []

    class CountedPoint(dict):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    points = [CountedPoint(size=size) for size in range(1000)]
    assert without_excluded(points, [{"size": [size]} for size in range(500)]) == points[500:]
    assert len(reads) == len(points)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("size = " + "[" * 100_000, "nested more than 16"),
        ("size = " + "{a = " * 100_000, "nested more than 16"),
        ("size = " + "[ # ]\n" * 1000, "nested more than 16"),
        ("size = " + '["]", ' * 1000, "nested more than 16"),
        ("size = " + "9" * 5000, "line 2 has a number or key of more than 200"),
        ("size = 0x" + "f_" * 5000 + "f", "more than 200"),
        ("a." * 30_000 + "a = 1", "more than 16 parts"),
        ("'=' . " * 30_000 + "a = 1", "more than 16 parts"),
        ("[" + "a." * 30_000 + "a]", "more than 16 parts"),
        ("size = {" + '"a".' * 30_000 + "a = 1}", "more than 16 parts"),
        (f"command = 'echo {'a' * 900_000}'", "may have 50,000 characters"),
        ("size = 9\n" + "".join(f"environment.V{n} = [1, 2]\n" for n in range(300)), "is 200"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_past_the_limits_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Campaign(write_campaign(text))


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_text_comments_and_long_lists_are_within_the_limits(quote):
    text, numbers = "[{a." * 100 + "9" * 500, [n + 0.5 for n in range(100)]
    Path("a.toml").write_text(f"a = {quote}{text}{quote} # {text}\nb = {numbers}")
    assert read_toml(Path("a.toml")) == {"a": text, "b": numbers}
