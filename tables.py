"""A table of strings as Markdown, CSV or LaTeX. Its first row is the header."""

import csv
import io
import re
from collections.abc import Sequence
from statistics import fmean, stdev

Table = Sequence[Sequence[str]]
LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def mean_and_spread(values: Sequence[float], wanted: int) -> str:
    """Mean ± sample standard deviation, with the count where some of the `wanted` values are missing."""
    if not values:
        return "missing"
    spread = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
    return f"{fmean(values):.1f}{spread}" + (f" ({len(values)} of {wanted} seeds)" if len(values) < wanted else "")


def as_markdown(table: Table) -> str:
    rows = [[re.sub(r"[\\|*_`<>\[\]$~]", r"\\\g<0>", cell) for cell in row] for row in table]
    rows.insert(1, ["---"] + ["---:"] * (len(table[0]) - 1))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    return text.getvalue()


def as_latex(table: Table) -> str:
    head, *body = (" & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


FORMATS = {"md": as_markdown, "csv": as_csv, "tex": as_latex}
