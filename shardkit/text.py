"""Numbers, names and tables as people write and read them."""

import re
import unicodedata
from collections.abc import Container, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?[0-9]{1,18}([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")  # or a whole number with three decimals
_LOGIN = re.compile(r"(://|\bhttps?:/)[^/\s]+@")  # a Path makes one slash of two
_QUERY = re.compile(r"(\bhttps?:/[^\s?]{0,2048})\?[^\s'\"]*[^\s'\".,:;)]")


def hide_url_secrets(text: str) -> str:
    """Without the logins and queries of the URLs in it."""
    return _QUERY.sub(r"\1?...", _LOGIN.sub(r"\1", text))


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
