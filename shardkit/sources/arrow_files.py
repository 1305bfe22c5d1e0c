"""Parquet files and Arrow's own, read alike: in groups of rows."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.sources.base import PART_BYTES
from shardkit.sources.containers import require
from shardkit.sources.paths import RemotePath, open_file
from shardkit.sources.volumes import prefetch_range


class TableFile(ABC):
    schema: Any

    @abstractmethod
    def groups(self) -> list[tuple[int, int]]:
        """Each one's rows and bytes."""

    @abstractmethod
    def batches(self, group: int, rows: int, columns: list[str] | None = None) -> Iterator[Any]:
        """A group's record batches, of at most so many rows."""

    @abstractmethod
    def prefetch(self, group: int) -> None: ...


@contextlib.contextmanager
def open_table(path: str, kind: str) -> Iterator[TableFile]:
    """`kind` is "parquet" or "arrow"."""
    parquet, arrow = (require(name, "parquet", path) for name in ("pyarrow.parquet", "pyarrow"))
    try:
        # An open file, so that the path cannot be taken for a URL.
        with arrow.memory_map(os.fsencode(path)) if kind == "arrow" else open_file(path) as file:
            if kind == "arrow":
                yield _ArrowFile(arrow.ipc, file, path)
            else:
                options = {"buffer_size": 1 << 20, "pre_buffer": False}
                yield _ParquetFile(parquet.ParquetFile(file, **options), path)
    except (OSError, arrow.ArrowException, UnicodeError, OverflowError) as error:
        raise ShardkitError(
            f"{path} is not a whole {kind} file ({str(error).strip()}). Download it again; in a "
            "Git clone, run `git lfs pull`."
        ) from None


class _ParquetFile(TableFile):
    def __init__(self, file: Any, path: str) -> None:
        self._file, self._path, self.schema = file, path, file.schema_arrow

    def groups(self) -> list[tuple[int, int]]:
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def batches(self, group: int, rows: int, columns: list[str] | None = None) -> Iterator[Any]:
        return self._file.iter_batches(rows, [group], columns, use_threads=False)

    def prefetch(self, group: int) -> None:
        if not isinstance(self._path, RemotePath):
            about = self._file.metadata.row_group(group)
            for chunk in map(about.column, range(about.num_columns)):
                offset = chunk.dictionary_page_offset or chunk.data_page_offset
                prefetch_range(self._path, offset, chunk.total_compressed_size)


class _ArrowFile(TableFile):
    """It is mapped, so listing its batches reads only their headers."""

    def __init__(self, ipc: Any, file: Any, path: str) -> None:
        self._path = path
        if file.read_at(6, 0) == b"ARROW1":
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(file)
        self.schema = reader.schema
        self._groups: list[list[Any]] = []
        self._sizes: list[int] = []
        for batch in batches:
            if not self._groups or self._sizes[-1] >= PART_BYTES:
                self._groups.append([])
                self._sizes.append(0)
            self._groups[-1].append(batch)
            self._sizes[-1] += batch.get_total_buffer_size()

    def groups(self) -> list[tuple[int, int]]:
        rows = (sum(map(len, group)) for group in self._groups)
        return list(zip(rows, self._sizes, strict=True))

    def batches(self, group: int, rows: int, columns: list[str] | None = None) -> Iterator[Any]:
        for whole in self._groups[group]:
            batch = whole.select(columns) if columns else whole
            batch.validate(full=True)  # Arrow trusts a file's offsets
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))

    def prefetch(self, group: int) -> None:
        prefetch_range(self._path, sum(self._sizes[:group]), self._sizes[group])
