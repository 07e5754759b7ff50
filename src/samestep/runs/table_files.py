"""A table as Markdown, LaTeX or CSV."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.runs.table import Cell, Labels, Table
from samestep.system.files import write_csv, write_text

SUFFIXES = (".md", ".tex", ".csv")

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "-": "-{}"}
_LATEX |= {"`": r"\textasciigrave{}", "'": r"\textquotesingle{}", '"': r"\texttt{\char34}"}
_LATEX |= {character: "\\" + character for character in "#$%&_{}"}
_SYMBOLS = dict(zip("≤≥≠≈∞", ("le", "ge", "ne", "approx", "infty"), strict=True))
_SYMBOLS |= {each: unicodedata.name(each).split()[-1].lower() for each in "αβγδεζηθικμνξπρστυφχψω"} | {
    "λ": "lambda"
}
_SYMBOLS |= {each: _SYMBOLS[each.lower()].title() for each in "ΓΔΘΛΞΠΣΥΦΨΩ"}
_LATEX |= {
    character: f"$\\{name}$" for character, name in _SYMBOLS.items()
}  # pdflatex has these only as maths


@dataclass
class _Markup:
    text: Callable[[str], str]  # keeps a user's text from being read as markup
    number: str  # these four are templates
    bold: str
    mark: str
    plus_minus: str


_AS_MARKDOWN = _Markup(
    lambda text: re.sub(r"([\\`*_|<>\[\]$~&])", r"\\\1", " ".join(text.split())),
    "{}",
    "**{}**",
    " ({})",
    "{} ± {}",
)
_AS_LATEX = _Markup(
    lambda text: " ".join(text.split()).translate(str.maketrans(_LATEX)),
    "${}$",
    r"{{\boldmath{}}}",
    r"\textsuperscript{{({})}}",  # a bare number would look like a power
    r"{} \pm {}",
)


def write(table: Table, path: Path, digits: int) -> None:
    if path.suffix == ".csv":
        records = _records(table)
        write_csv(path, list(records[0]), records)
    else:
        write_text(path, (latex if path.suffix == ".tex" else markdown)(table, digits))


def markdown(table: Table, digits: int) -> str:
    (head, *rows), notes = _grid(table, digits, _AS_MARKDOWN)
    lines = [f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows)]
    return "\n\n".join(["\n".join(lines), *notes]) + "\n"


def latex(table: Table, digits: int) -> str:
    """It needs the package booktabs, and for other scripts than Latin and Greek XeLaTeX or LuaLaTeX."""
    grid, notes = _grid(table, digits, _AS_LATEX)
    head, *rows = (" & ".join(cells) + r" \\" for cells in grid)
    alignment = "l" * len(table.row_keys) + "r" * (len(grid[0]) - len(table.row_keys))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *rows, r"\bottomrule"]
    lines += [r"\end{tabular}", *(rf"\par{{\footnotesize {note}\par}}" for note in notes)]
    return "\n".join(lines) + "\n"


def _grid(table: Table, digits: int, markup: _Markup) -> tuple[list[list[str]], list[str]]:
    """The head and the rows, and the notes below them."""
    marks: dict[str, int] = {}  # by what each says
    said = {cell.note for cell in table.cells.values()}
    of_all = said.pop() if len(said) == 1 < len(table.cells) else ""

    def score_of(cell: Cell) -> str:
        text = "none" if cell.mean is None else f"{cell.mean:z.{digits}f}"
        if cell.deviation is not None:
            text = markup.plus_minus.format(text, f"{cell.deviation:.{digits}f}")
        text = text if cell.mean is None else markup.number.format(text)
        text = markup.bold.format(text) if cell.is_best else text
        if cell.flaws and not of_all:
            text += markup.mark.format(marks.setdefault(cell.note, len(marks) + 1))
        return text

    def difference_of(cell: Cell) -> str:
        if not cell.difference:
            return ""  # the baseline's own, or one whose runs cannot be paired with those
        mean, low, high = (markup.number.format(f"{each:+.{digits}f}") for each in cell.difference)
        return f"{mean} [{low}, {high}]"

    places = [(column, score) for column in table.columns for score in table.scores]
    cells = {row: [table.cells[row, column, score] for column, score in places] for row in table.rows}
    # To fit a page, a row says its n once if it can, and has its differences on a line below.
    has_one_n = all(len({len(cell.values) for cell in each}) == 1 for each in cells.values())

    def line(labels: Sequence[str], texts: Iterable[str], counts: Sequence[str]) -> list[str]:
        pairs = [each for pair in zip(texts, counts, strict=True) for each in pair]
        return [*map(markup.text, labels), *([*pairs[::2], counts[0]] if has_one_n else pairs)]

    headings = [markup.text(_heading(table, column, score)) for column, score in places]
    grid = [line([_short(key) for key in table.row_keys], headings, ["n"] * len(places))]
    for row, own in cells.items():
        grid.append(line(row, map(score_of, own), [str(len(cell.values)) for cell in own]))
        if any(cell.difference for cell in own):
            labels = [""] * (len(row) - 1) + ["Δ [95 %]"]
            grid.append(line(labels, map(difference_of, own), [""] * len(own)))
    notes = [f"{markup.mark.format(number).strip()} {markup.text(flaws)}." for flaws, number in marks.items()]
    notes += [f"Every cell: {markup.text(of_all)}."] if of_all else []
    notes += [f"{markup.text(gap)}." for gap in table.gaps]
    return grid, notes


def _short(key: str) -> str:
    return key.removesuffix("._target_")


def _heading(table: Table, column: Labels, score: str) -> str:
    settings = [f"{_short(key)}={value}" for key, value in zip(table.column_keys, column, strict=True)]
    return ", ".join([score, *settings])


def _records(table: Table) -> list[dict[str, object]]:
    """One for each cell, with all digits."""
    keys, records = [_short(key) for key in (*table.row_keys, *table.column_keys)], []
    for (row, column, score), cell in table.cells.items():
        record: dict[str, object] = dict(zip(keys, row + column, strict=True))
        record |= {"score": score, "mean": cell.mean, "std": cell.deviation, "n": len(cell.values)}
        record |= zip(("difference", "low", "high"), cell.difference or (None, None, None), strict=True)
        records.append(
            record | {"best": cell.is_best, "flaws": "; ".join(filter(None, [cell.note, *table.gaps]))}
        )
    return records
