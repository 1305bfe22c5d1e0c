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
    r"-?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][+-]?[0-9]{1,3})?|[+-]?(0|[1-9][0-9]*)?\.[0-9]+|[+-]?inf"
)
_PLAIN_SIGNS = {0x2212: "-"} | {0xFEE0 + code: code for code in range(0x21, 0x7F)}  # full-width
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
EXACT_IN_FLOATS = 2**53
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "?"}  # among numbers
MISSING |= {"#div/0!", "#value!", "#num!", "#ref!"}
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


def are_numbers(cells: Iterable[str], decimal_commas: bool = False) -> bool:
    """Whether a column has numbers, which `as_number` keeps, and else only gaps."""
    found, grouped = False, set[tuple[str, bool]]()
    for cell in map(_in_ascii, cells):
        if cell in MISSING:
            continue
        if decimal_commas:
            grouped |= {(mark, bool(_GROUPED.fullmatch(cell))) for mark in ".," if mark in cell}
            cell = cell.replace(",", ".")
        if not _QUANTITY.fullmatch(cell):
            return False
        limit = math.inf if "e" in cell else EXACT_IN_FLOATS
        if "inf" not in cell and abs(float(cell)) >= limit:
            return False
        found = True
    # There, 1,234 and 1.234 may be over a thousand, unless the likes of 0,5 stand by them.
    return found and all((mark, False) in grouped for mark, _ in grouped)


def as_number(cell: str) -> int | float | None:
    """A cell of a column that `are_numbers` accepts. None for a gap."""
    if (cell := _in_ascii(cell)) in MISSING:
        return None
    return int(cell) if cell.lstrip("-").isdigit() else float(cell.replace(",", "."))


def _in_ascii(cell: str) -> str:
    return cell.lower() if cell.isascii() else cell.translate(_PLAIN_SIGNS).lower()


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
