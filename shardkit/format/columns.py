"""The keys of the samples' `json` fields, stored by column, to be read without the images.

The file repeats what the shards hold, so a dataset is whole without it.
"""

import collections
import contextlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from shardkit.errors import DataError
from shardkit.format import tar
from shardkit.format.index import Index
from shardkit.format.manifest import Manifest, Shard
from shardkit.storage import Store
from shardkit.storage.store import Unavailable

COLUMNS_NAME = "columns.bin"
FIELD = "json"
_SIZE_BYTES = 8
_LEAST_ROOM = 1 << 20

# One shard's columns by name: each a deflated JSON list of row, value, row, value...
ShardColumns = dict[str, bytes]


class DamagedColumns(DataError):
    def __init__(self, where: str, cause: str) -> None:
        super().__init__(where, cause)
        self.where, self.cause = where, cause

    def __str__(self) -> str:
        return f"{self.where} is damaged: {self.cause}."


def json_object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


class ColumnsBuilder:
    """Takes one shard's `json` fields in turn. One that is no JSON object has no values."""

    def __init__(self) -> None:
        self._columns: dict[str, bytearray] = {}
        self._rows = 0

    def add(self, field: bytes) -> None:
        with contextlib.suppress(ValueError, RecursionError):
            if field and isinstance(found := json.loads(field), dict):
                for name, value in found.items():
                    entry = b"%d,%s," % (self._rows, json.dumps(value).encode())
                    self._columns.setdefault(name, bytearray()).extend(entry)
        self._rows += 1

    def finish(self) -> ShardColumns:
        return {name: zlib.compress(b"[%s]" % text[:-1]) for name, text in self._columns.items()}


def write_columns(file: BinaryIO, index_sha256: str, shards: Iterable[ShardColumns]) -> None:
    """All shards' columns, then a table of their sizes, then the table's size."""
    sizes = []
    for columns in shards:
        sizes.append({name: len(data) for name, data in columns.items()})
        file.write(b"".join(columns.values()))
    table = zlib.compress(json.dumps({"index": index_sha256, "shards": sizes}).encode())
    file.write(table + len(table).to_bytes(_SIZE_BYTES, "little"))


def scan_columns(index: Index, progress: Callable[[int], object]) -> Iterator[ShardColumns]:
    """From the shards, in one pass. `progress` is told the bytes as they are read."""
    for _, start, stop in index.by_shard(0, index.samples):
        builder = ColumnsBuilder()
        for fields in index.scan(
            start, stop, lambda span: tar.read_fields(span, [FIELD]), progress
        ):
            builder.add(fields.get(FIELD, b""))
        yield builder.finish()


class ColumnFile:
    """Damage raises DamagedColumns. A missing file, or that of another index, FileNotFoundError."""

    def __init__(self, store: Store, manifest: Manifest, name: str = "") -> None:
        name = name or manifest.file(COLUMNS_NAME)
        self._store, self._name, self._shards = store, name, manifest.shards
        self._places: list[dict[str, tuple[int, int]]] = []
        with self._checking():
            end = store.size(name) - _SIZE_BYTES
            size = int.from_bytes(store.read(name, end, _SIZE_BYTES), "little") if end > 0 else 0
            if not 0 < size <= end:
                raise ValueError("it is cut short")
            table = _inflate(store.read(name, end - size, size), manifest.size)
            if table["index"] != manifest.index.sha256:
                raise FileNotFoundError(name)
            at = 0
            for sizes in table["shards"]:
                self._places.append({})
                for column, length in sizes.items():
                    if type(length) is not int or length < 0:
                        raise ValueError("its table is wrong")
                    self._places[-1][column], at = (at, length), at + length
            if (at, len(self._places)) != (end - size, len(self._shards)):
                raise ValueError("its table is wrong")
        self.names = {column for places in self._places for column in places}

    def stored(self, shard: int) -> ShardColumns:
        """As `write_columns` takes them."""
        with self._checking():
            places = self._places[shard]
            start = min((at for at, _ in places.values()), default=0)
            size = sum(length for _, length in places.values())
            data = memoryview(self._store.read(self._name, start, size) if size else b"")
            return {name: bytes(data[at - start :][:n]) for name, (at, n) in places.items()}

    def filled(self, shard: int) -> Iterator[tuple[str, dict[int, Any]]]:
        """Each column's values by row. A row that lacks a column costs nothing."""
        for column, data in self.stored(shard).items():
            with self._checking():
                values = _by_row(data, self._shards[shard])
            yield column, values

    def kinds(self) -> dict[str, set[type]]:
        """The types of each column's values, in the first shard that has it."""
        kinds: dict[str, set[type]] = {}
        for shard, places in enumerate(self._places):
            for column, values in self.filled(shard) if not places.keys() <= kinds.keys() else ():
                kinds.setdefault(column, set(map(type, values.values())))
        return kinds

    def values(self, shard: int, column: str) -> list[Any]:
        """One for each of the shard's samples; None where it has none."""
        if column not in self._places[shard]:
            return [None] * self._shards[shard].samples
        with self._checking():
            data = self._store.read(self._name, *self._places[shard][column])
            values = _by_row(data, self._shards[shard])
        return list(map(values.get, range(self._shards[shard].samples)))

    def check(self) -> None:
        for shard in range(len(self._shards)):
            collections.deque(self.filled(shard), 0)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        where = self._store.describe(self._name)
        try:
            yield
        except FileNotFoundError:
            raise
        except Unavailable as error:
            raise DataError(f"Cannot read {where}: {error}.") from error
        except PermissionError as error:  # how a bucket that cannot be listed says "missing"
            raise FileNotFoundError(self._name) from error
        except OSError as error:
            raise DamagedColumns(where, f"it cannot be read: {error.strerror or error}") from error
        except (zlib.error, LookupError, TypeError, AttributeError, RecursionError):
            raise DamagedColumns(where, "it does not decode") from None
        except ValueError as error:
            raise DamagedColumns(where, str(error)) from None


def _by_row(data: bytes | bytearray, shard: Shard) -> dict[int, Any]:
    entries = _inflate(data, shard.size)
    values = dict(zip(entries[::2], entries[1::2], strict=True))
    if values and not 0 <= min(values) <= max(values) < shard.samples:
        raise ValueError("it does not decode")
    return values


def _inflate(data: bytes | bytearray, stored_bytes: int) -> Any:
    """JSON's escapes make a byte at most six, so a forged file gets no more room than that."""
    inflater = zlib.decompressobj()
    text = inflater.decompress(data, 6 * stored_bytes + _LEAST_ROOM)
    if not inflater.eof:
        raise ValueError("it does not decode")
    return json.loads(text)
