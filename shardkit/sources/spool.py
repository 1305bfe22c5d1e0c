"""Bytes that must wait for their turn, kept in a temporary file that has no name."""

import contextlib
import marshal
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator, Mapping

from shardkit.errors import ShardkitError
from shardkit.sources.base import Overlay

_IN_MEMORY = 8 << 20  # a smaller spool needs no disk
_SHORT_FIELDS = 256  # bytes in a row's fields: a reference to fewer would save little

Extent = tuple[int, int]  # an offset and a size


class Spool:
    """Its file lasts as long as anything refers to it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, data: bytes) -> Extent:
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(data)
                self._file.flush()
                return offset, len(data)
        except OSError as error:
            with contextlib.suppress(OSError):  # closing tries the write again
                self._file.close()
            raise ShardkitError(
                f"Cannot keep the source's captions, masks or twins in a temporary file: "
                f"{error.strerror}. Set TMPDIR to a folder with room for them."
            ) from None

    def get(self, extent: Extent) -> bytes:
        with self._lock:
            self._file.seek(extent[0])
            return self._file.read(extent[1])

    def keep(self, fields: dict[str, bytes]) -> Mapping[str, bytes]:
        """The same fields, out of memory if they are long."""
        if _are_short(fields):
            return fields
        return SpooledFields(self, *self.put(marshal.dumps(fields)))


class SpooledFields(Mapping[str, bytes]):
    """Stands for a dict: a fingerprint sees that dict's `repr`, and a worker is sent the dict."""

    __slots__ = ("_offset", "_spool", "size")

    def __init__(self, spool: Spool, offset: int, size: int) -> None:
        self._spool, self._offset, self.size = spool, offset, size

    def _load(self) -> dict[str, bytes]:
        return marshal.loads(self._spool.get((self._offset, self.size)))

    def __getitem__(self, name: str) -> bytes:
        return self._load()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._load())

    def __len__(self) -> int:
        return len(self._load())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._load())

    def __reduce__(self) -> tuple:
        return dict, (self._load(),)


class SpooledOverlay:
    """Stands for an Overlay, which is what a worker is sent."""

    __slots__ = ("_name", "_offset", "_spool", "size")

    def __init__(self, spool: Spool, overlay: Overlay) -> None:
        self._spool, self._name = spool, overlay.name
        self._offset, self.size = spool.put(overlay.data)

    def load(self) -> Overlay:
        return Overlay(self._spool.get((self._offset, self.size)), self._name)

    def __reduce__(self) -> tuple:
        return Overlay, (self.load().data, self._name)


class FieldsList:
    """Each row's fields, or None, in 8 bytes of memory a row."""

    def __init__(self) -> None:
        self._spool, self._edges = Spool(), array("Q", [0])

    def append(self, fields: dict[str, bytes]) -> None:
        size = self._spool.put(marshal.dumps(fields))[1] if fields else 0
        self._edges.append(self._edges[-1] + size)

    def __getitem__(self, row: int) -> Mapping[str, bytes] | None:
        """As `Spool.keep` gives them."""
        start, stop = self._edges[row], self._edges[row + 1]
        if start == stop:
            return None
        fields = marshal.loads(self._spool.get((start, stop - start)))
        return fields if _are_short(fields) else SpooledFields(self._spool, start, stop - start)

    def __iter__(self) -> Iterator[Mapping[str, bytes] | None]:
        return map(self.__getitem__, range(len(self._edges) - 1))


def _are_short(fields: dict[str, bytes]) -> bool:
    return sum(map(len, fields.values())) <= _SHORT_FIELDS
