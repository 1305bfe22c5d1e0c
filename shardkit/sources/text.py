"""Text files as editors and spreadsheets save them."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError

_NOT_TEXT = {
    b"PK\3\4": "a workbook or an archive, not text. Save it as CSV.",
    b"\xd0\xcf\x11\xe0": "a workbook or an archive, not text. Save it as CSV.",
    b"MATLAB ": "a MATLAB file. Save its file names and labels as CSV, and give that instead.",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
}
_INVISIBLE = " \t\r\n\x1a\xa0\u200b\u200e\u200f\u202f\u3000\ufeff"
NAME_THE_ENCODING = (
    "name its encoding with --encoding, such as cp1252 (Western), cp1251 (Cyrillic), gbk or "
    "shift_jis."
)
_HEAD = 4096
_STEP = 1 << 20


class Text:
    """A file whose lines can be read many times without being held.

    It is Unicode in any form, unless `encoding` is given: a code page is never guessed.
    """

    def __init__(self, content: bytes | Path, title: str, encoding: str | None = None) -> None:
        self._content, self.title = content, title
        self._version: tuple[int, int] | None = None
        head = self._read(0, _HEAD)
        for mark, what in _NOT_TEXT.items():
            if head.startswith(mark) and (b"\0" in head or mark.startswith(b"version")):
                raise ShardkitError(f"{title} is {what}")
        self._encoding = encoding or json.detect_encoding(head)
        self.start = head.decode(self._encoding, "replace")  # enough to tell what the file is
        self._refuse_binary(self.start)

    @classmethod
    def of_file(cls, path: str, encoding: str | None) -> "Text":
        """A pipe is held, once its start shows that it is text."""
        with _reading(path), open(path, "rb") as file:
            cls(head := file.read(_HEAD), path, encoding)
            content = Path(path) if file.seekable() else head + file.read()
        return cls(content, path, encoding).checked()

    def lines(self, errors: str = "replace") -> io.TextIOWrapper:
        """In any line ending. Until it is `checked`, letters may be replaced."""
        file = io.BufferedReader(_Reading(self._read), 1 << 16)
        return io.TextIOWrapper(file, self._encoding, errors)

    def checked(self) -> "Text":
        """Itself, once all of it is seen to be text in its encoding."""
        lines = self.lines("strict")
        try:
            while piece := lines.read(_STEP):
                self._refuse_binary(piece)
        except UnicodeError:
            raise ShardkitError(
                f"{self.title}, line {self._first_bad_line()}: this is not {self._encoding} text. "
                f"Save it as UTF-8, or {NAME_THE_ENCODING}"
            ) from None
        return self

    def _first_bad_line(self) -> int:
        pairs = enumerate(itertools.zip_longest(self.lines("replace"), self.lines("ignore")), 1)
        with contextlib.suppress(UnicodeError):  # of UTF-16 without its byte-order mark
            return next((line for line, (marked, bare) in pairs if marked != bare), 1)
        return 1

    def _refuse_binary(self, text: str) -> None:
        if "\0" in text:
            raise ShardkitError(
                f"{self.title} is not a text file, as it holds a NUL character. If it is a list, "
                "save it as UTF-8 text, or name its --encoding."
            )

    def _read(self, offset: int, size: int) -> bytes:
        """Every reading gives the same bytes, or an error."""
        if isinstance(self._content, bytes):
            return self._content[offset : offset + size]
        with _reading(self.title), self._content.open("rb", buffering=0) as file:
            data, status = os.pread(file.fileno(), size, offset), os.fstat(file.fileno())
        self._version = self._version or (status.st_size, status.st_mtime_ns)
        if self._version != (status.st_size, status.st_mtime_ns):
            raise ShardkitError(
                f"{self.title} changed while it was read. Try again once it is at rest."
            )
        return data


class _Reading(io.RawIOBase):
    """A place of its own in a file. It holds nothing open, as a reading may be dropped halfway."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read, self._place = read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._place, len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


@contextlib.contextmanager
def _reading(title: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardkitError(f"Cannot read {title}: {error.strerror}. Check the path.") from None


def decoded(data: bytes, encoding: str | None, what: str) -> str:
    """A caption or a name. `encoding` is for what is not Unicode, as a source may have both."""
    for name in filter(None, (json.detect_encoding(data), encoding)):
        with contextlib.suppress(UnicodeError):
            return data.decode(name)
    raise ShardkitError(
        f"{what} is not {encoding or 'Unicode'} text. Convert it to UTF-8, or {NAME_THE_ENCODING}"
    )


def trim(text: str) -> str:
    return text.strip(_INVISIBLE)


def is_remark(line: str) -> bool:
    return line.startswith(("#", "// ", "```"))
