"""Text files as editors and spreadsheets save them."""

import codecs
import contextlib
import io
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shardkit.errors import ShardkitError
from shardkit.sources.base import warn

# Code pages cannot be told apart by a few names, so only the commonest is tried unasked.
_WINDOWS = "Windows-1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WINDOWS)
_NOT_TEXT = {
    b"PK\3\4": "a workbook or an archive, not text. Save it as CSV.",
    b"\xd0\xcf\x11\xe0": "a workbook or an archive, not text. Save it as CSV.",
    b"MATLAB ": "a MATLAB file. Save its file names and labels as CSV, and give that instead.",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
}
_INVISIBLE = " \t\r\n\x1a\xa0\u200b\u200e\u200f\u202f\u3000\ufeff"
_STEP = 1 << 20
_WIDE = re.compile(r"utf.?(16|32)", re.IGNORECASE)
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Text:
    """A file whose lines can be read many times without being held."""

    def __init__(self, content: bytes | Path, title: str, encoding: str | None = None) -> None:
        self._content = content if isinstance(content, bytes) else _OpenFile(content, title)
        self.title, self._asked = title, encoding
        head = self._bytes().read(_STEP)
        for mark, what in _NOT_TEXT.items():
            if head.startswith(mark) and (b"\0" in head or mark.startswith(b"version")):
                raise ShardkitError(f"{title} is {what}")
        self._encoding = encoding or self._detect(head)

    @classmethod
    def of_file(cls, path: str, encoding: str | None) -> "Text":
        """Any file of no known kind ends up here, so its start is checked before all is read."""
        with _reading(path), open(path, "rb") as file:
            head = file.read(4096)
            list(cls(head, path, encoding)._pieces())
            content = Path(path) if file.seekable() else head + file.read()
        return cls(content, path, encoding).checked()

    def lines(self) -> io.TextIOWrapper:
        """In any line ending. Bytes that do not fit the encoding become surrogate escapes."""
        errors = "replace" if _WIDE.match(self._encoding) else "surrogateescape"
        return io.TextIOWrapper(self._bytes(), self._encoding, errors)

    def checked(self) -> "Text":
        """Itself, once it is seen to be text. Letters that may be garbled get a warning."""
        guessed = not self._asked and self._encoding == _WINDOWS
        line, before, shown = 1, "", None
        for piece in self._pieces():
            if shown is not None:
                continue
            odd = not piece.isascii() and (_NOT_ASCII if guessed else _UNDECODED).search(piece)
            end = odd.start() if odd else len(piece)
            line, before = line + piece.count("\n", 0, end), (before + piece[:end])[-20:]
            if odd:
                shown = before.rpartition("\n")[2] + piece[end : end + 20].partition("\n")[0]
        if shown is not None:
            warn(
                f"{self.title} is not {self._asked or 'UTF-8'}, and line {line} was read as "
                f"{shown!r}. Name its encoding with --encoding, such as cp1252 (Western), cp1251 "
                "(Cyrillic), gbk or shift_jis."
            )
        return self

    def _bytes(self) -> BinaryIO:
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        return io.BufferedReader(_Cursor(self._content), 1 << 16)

    def _detect(self, head: bytes) -> str:
        """A long file is judged by its start, and by the first stretch that is not UTF-8."""
        encoding = _guess(head)
        if len(head) < _STEP or _WIDE.match(encoding) or head.startswith(codecs.BOM_UTF8):
            return encoding
        file, decoder = self._bytes(), codecs.getincrementaldecoder("utf-8")()
        try:
            while piece := file.read(_STEP):
                decoder.decode(piece)
        except UnicodeDecodeError as error:
            return _guess(error.object[max(0, error.start - 4096) :] + file.read(4096))
        return "utf-8"

    def _pieces(self) -> Iterator[str]:
        lines = self.lines()
        try:
            while piece := lines.read(_STEP):
                if "\0" in piece:
                    raise ShardkitError(
                        f"{self.title} is not a text file. If it is a list, save it as UTF-8 "
                        "text, or name its --encoding."
                    )
                yield piece
        except UnicodeError:
            raise ShardkitError(
                f"{self.title} is not {self._encoding} text. Check --encoding."
            ) from None


class _OpenFile:
    """Closed when nothing refers to it. Every reading gives the same bytes, or an error."""

    def __init__(self, path: Path, title: str) -> None:
        self._title = title
        with _reading(title):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._opened = self._version()

    def read(self, offset: int, size: int) -> bytes:
        with _reading(self._title):
            data, version = os.pread(self._descriptor, size, offset), self._version()
        if version != self._opened:
            raise ShardkitError(
                f"{self._title} changed while it was read. Try again once it is at rest."
            )
        return data

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class _Cursor(io.RawIOBase):
    """A place of its own in a file, as several readings may be under way."""

    def __init__(self, file: _OpenFile) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._place, len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


@contextlib.contextmanager
def _reading(title: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardkitError(f"Cannot read {title}: {error.strerror}. Check the path.") from None


def _guess(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def trim(text: str) -> str:
    return text.strip(_INVISIBLE)


def is_remark(line: str) -> bool:
    return line.startswith(("#", "// ", "```"))
