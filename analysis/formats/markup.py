"""Tables in Markdown and LaTeX, to paste into a paper.

Special characters in cells are escaped, so that users' text is never interpreted as markup.
"""

import re
from collections.abc import Sequence

from tabulate import tabulate

from solvemeter.analysis.formatting import escaped

_GREEK_NAMES = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
    sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"""
_GREEK = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK_NAMES.split(), strict=True))
_LATEX_ESCAPES = str.maketrans(
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {"^": r"\^{}", "~": r"\textasciitilde{}", "\\": r"\textbackslash{}", "|": r"\textbar{}"}
    | {"<": r"\ensuremath{<}", ">": r"\ensuremath{>}"}
    | {"×": r"$\times$", "·": r"$\cdot$", "₂": "$_2$"}
    | {letter: rf"$\{name}$" for letter, name in _GREEK.items()}
    # At the start of a row, LaTeX would read these as arguments of the previous row's `\\`.
    | {"[": "{[}", "*": "{*}"}
)
#: In a cell, which may hold a command, quotes stay straight.
_LATEX_QUOTES = str.maketrans(
    {"'": r"\textquotesingle{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)
#: Besides ASCII, pdfLaTeX's default fonts have only these letters of Latin-1.
_LATEX_LETTERS = re.compile("[À-ÏÑ-Ýß-ïñ-ýÿ]")
#: A cell with a number: the digits before the point, the rest of the number, and what follows it.
_NUMBER = re.compile(r"(-?\d+(?:,\d{3})*)((?:\.\d+)?(?:e[-+]\d+)?)((?: \(.*|, \d+ jobs?)?)")
_MISSING = ("", "-", "n/a")


def as_markdown(headings: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    """Return a Markdown table, followed by its caption."""

    def literal(texts: Sequence[str]) -> list[str]:
        return [re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text) for text in texts]

    table = tabulate(map(literal, rows), literal(headings), "pipe", disable_numparse=True)
    return f"{table}\n\n{literal([caption])[0]}"


def as_latex(headings: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    """Return a `tabular` for the booktabs package, with the numbers aligned at the decimal point.

    The caption precedes the table as a comment.
    """
    columns = [_latex_column(*column) for column in zip(headings, *rows, strict=True)]
    alignments, titles, *cells = zip(*columns, strict=True)
    lines = [
        f"% {' '.join(caption.split())}",
        rf"\begin{{tabular}}{{{' '.join(alignments)}}}",
        r"\toprule",
        " & ".join(titles) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in cells),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _latex_column(heading: str, *cells: str) -> list[str]:
    """Return the alignment, the heading and the cells of one column, in LaTeX.

    A column of numbers with fractions or intervals becomes three columns that touch: the digits
    before the point, the rest of the number, and the interval.
    """
    title = _latex_text(heading)
    texts = [_latex_text(cell).translate(_LATEX_QUOTES) for cell in cells]
    numbers = [_NUMBER.fullmatch(text) for text in texts]
    pairs = list(zip(numbers, texts, strict=True))
    if not any(numbers) or not all(number or text in _MISSING for number, text in pairs):
        return ["l", title, *texts]
    if not any(number[2] or number[3] for number in numbers if number):
        return ["r", title, *texts]

    def spanning(text: str) -> str:
        return rf"\multicolumn{{3}}{{c}}{{{text}}}"

    def split(number: re.Match[str]) -> str:
        text = "&".join(number.groups()).replace("& ", r"&\ ")
        return re.sub(r"(?<=\d)e\+?(-?)0*(\d+)", r"$\\times10^{\1\2}$", text)

    return ["r@{}l@{}l", spanning(title), *(split(n) if n else spanning(t) for n, t in pairs)]


def _latex_text(text: str) -> str:
    """Escape text for LaTeX. A character that pdfLaTeX cannot set is shown as Python's escape."""

    def is_known(character: str) -> bool:
        is_letter = bool(_LATEX_LETTERS.match(character))
        return character.isascii() or is_letter or ord(character) in _LATEX_ESCAPES

    text = "".join(each if is_known(each) else escaped(each) for each in text)
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))  # LaTeX joins -- into a dash.
