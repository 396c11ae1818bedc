"""The table of configurations, and that of the ratios between them."""

from collections.abc import Iterator, Sequence

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.paired import Pairing, pairings, ratios
from solvemeter.analysis.comparison.summary import METHOD, Summary
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.uncertainty import Estimate

_MOST_ROWS = 100
_BESIDE = {"tolerance": "without protection", "faults": "without faults"}


def configuration_table(configurations: Configurations) -> Block:
    summary = Summary.of(configurations)
    headings, rows = summary.for_people()
    text = f"{summary.caption} {METHOD}"
    if rows[_MOST_ROWS:]:
        text += f" These are the first {_MOST_ROWS} of {len(rows):,}."
    text += " solvemeter table gives all of them as Markdown, LaTeX or CSV."
    return Block("Configurations", text.strip(), headings, rows[:_MOST_ROWS])


def paired_costs(configurations: Configurations) -> Iterator[Block]:
    among = list(pairings(configurations))
    metrics = configurations.known(configurations.time.column, configurations.energy.column)
    if not among or not metrics:
        return
    columns = [ratios(configurations, metric, among) for metric in metrics]
    rows = [[p.label, len(p.pairs), *each] for p, *each in zip(among, *columns, strict=True)]
    text = (
        "Ratios between configurations that differ in nothing else but the nodes that spares need: "
        "the geometric mean over the pairs, with its 95% interval. An interval that holds 1 shows "
        "no difference."
    )
    headings = ["Comparison", "Pairs", *(metric.name for metric in metrics)]
    yield Block("Paired costs", text, headings, rows, finding=_finding(among, columns[0]))


def _finding(among: Sequence[Pairing], times: Sequence[Estimate | None]) -> str:
    """The first comparison of each kind, for each solver."""
    sentences: dict[tuple[str, str], str] = {}
    for pairing, ratio in zip(among, times, strict=True):
        if ratio and not pairing.is_unrecovered:
            doubt = " (a single job each)" if ratio.low is None else ", which is within the noise"
            sentence = f"{ratio} times as long as {_BESIDE.get(pairing.changed, pairing.base)}"
            sentence += doubt * (ratio.verdict == "unresolved")
            key = pairing.changed, pairing.pairs["solver"][0]
            sentences.setdefault(key, f"With {pairing.ours}, a solve takes {sentence}.")
    return " ".join(sentences.values())
