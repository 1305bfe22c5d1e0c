"""Numbers, names and tables as people write and read them."""

import math
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?[0-9]{1,18}([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")  # or a whole number with three decimals
# Not `007` or a telephone number's `+49`, which would lose something.
_QUANTITY = re.compile(
    r"-?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][+-]?[0-9]{1,3})?|[+-]?(0|[1-9][0-9]*)?\.[0-9]+|[+-]?inf",
    re.IGNORECASE,
)
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
EXACT_IN_FLOATS = 2**53
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "?"}  # among numbers


def fold(text: str) -> str:
    """A form in which spellings that a person takes for the same are equal."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def as_integer(cell: str) -> int | None:
    """Spreadsheets and NumPy also write 3 as 3.0, 3,0 and 3.0e+00."""
    cell = cell if cell.isascii() else fold(cell)  # full-width digits
    if not _NUMBER.fullmatch(cell) or _THOUSANDS.fullmatch(cell):
        return None
    number = Decimal(cell.replace(",", "."))
    return int(number) if number == int(number) else None


def are_numbers(cells: Iterable[str], decimal_commas: bool = False) -> bool:
    """Whether a column has numbers, which `as_number` keeps, and else only gaps."""
    found, commas = False, set[bool]()
    for cell in cells:
        if cell.lower() in MISSING:
            continue
        if decimal_commas and "," in cell:
            commas.add(bool(_GROUPED.fullmatch(cell)))
            cell = cell.replace(",", ".")
        if not _QUANTITY.fullmatch(cell):
            return False
        size, is_scientific = abs(float(cell)), "e" in cell.lower()
        if cell[-1] not in "fF" and size >= (math.inf if is_scientific else EXACT_IN_FLOATS):
            return False
        found = True
    return found and commas != {True}  # 1,234 may be over a thousand, unless 0,5 stands by it


def as_number(cell: str) -> int | float | None:
    """A cell of a column that `are_numbers` accepts. None for a gap."""
    if cell.lower() in MISSING:
        return None
    return int(cell) if cell.lstrip("-").isdigit() else float(cell.replace(",", "."))


def byte_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:,.0f} bytes" if unit == "bytes" else f"{figure(size)} {unit}"


def figure(value: float) -> str:
    """With decimals only where they matter."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 0.995 else 2}f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{figure(seconds)} s"
    return f"{figure(seconds / 60)} min" if seconds < 7200 else f"{figure(seconds / 3600)} h"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


class _Lines(str):
    """Escaped text, whose line breaks are shardkit's own."""


def lines(*texts: str) -> str:
    """A message of several lines. In any other, a line break is escaped as part of a name."""
    return _Lines("\n".join(map(printable, texts)))


def printable(text: str) -> str:
    """Names come from files: escape what would break the output or steer the terminal."""
    if isinstance(text, _Lines) or text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def columns(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Lines with aligned cells. The columns numbered in `right` align to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if number in right else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
