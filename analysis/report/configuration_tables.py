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
    """A sentence for each kind of comparison, from each solver's first."""
    phrases: dict[str, dict[object, str]] = {}
    for pairing, ratio in zip(among, times, strict=True):
        if ratio and not pairing.is_unrecovered:
            doubt = " (from single jobs)" if ratio.low is None else " (within the noise)"
            phrase = f"{ratio} for {pairing.ours}{doubt * (ratio.verdict == 'unresolved')}"
            first = pairing.pairs.row(0, named=True)
            kind = first["solver"], pairing.changed == "solver" and first["tolerance"] > 0
            base = _BESIDE.get(pairing.changed) or f"of {first['solver_base']}"
            phrases.setdefault(base, {}).setdefault(kind, phrase)
    sentences = (f"The time over that {b} is {'; '.join(p.values())}." for b, p in phrases.items())
    return "\n".join(sentences)
