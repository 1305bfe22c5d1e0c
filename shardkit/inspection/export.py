"""`shardkit export`: the index files of other libraries, for a dataset or a folder of splits."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator

import numpy as np

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format import companions, tar
from shardkit.format.index import Index, index_in
from shardkit.format.manifest import Manifest, Shard, read_settled_manifest
from shardkit.format.permissions import dataset_permissions
from shardkit.inspection.splits import find_splits
from shardkit.progress import Progress
from shardkit.storage import Folder
from shardkit.storage.permissions import Permissions

DEFAULT_READERS = ("dali", "wids", "open_clip")
READERS = (*DEFAULT_READERS, "timm", "huggingface")

Member = tuple[str, int, int]  # its name, and the offset and size of its data


def export(root: Folder, readers: Iterable[str], overwrite: bool, progress: Progress) -> list[str]:
    """Returns the files' locations. One that is there already must be the same, or is refused."""
    wanted = {name.lower().replace("-", "_") for name in readers}
    if unknown := sorted(wanted - set(READERS)):
        raise UsageError(f"--for takes {', '.join(READERS)}, not {unknown[0]!r}.")
    written = []
    try:
        splits = {
            name: read_settled_manifest(root.child(name)) for name in find_splits(root) or [""]
        }
        permissions_in = functools.cache(dataset_permissions)
        for folder, name, data in _files(root, splits, wanted, progress):
            _write(folder, name, data, overwrite, permissions_in(folder))
            written.append(folder.describe(name))
    except OSError as error:
        if isinstance(error, ShardkitError):
            raise
        raise ShardkitError(
            f"Cannot export into {root.location}: {error.strerror or error}."
        ) from error
    return written


def _files(
    root: Folder, splits: dict[str, Manifest], wanted: set[str], progress: Progress
) -> Iterator[tuple[Folder, str, bytes]]:
    if "timm" in wanted:
        yield root, companions.TIMM_NAME, companions.timm_info(splits)
    if "huggingface" in wanted:
        yield root, companions.HUGGING_FACE_NAME, companions.hugging_face_config(splits)
    for split, manifest in splits.items():
        folder = root.child(split)
        with_bad_samples = "indexed" in manifest.origin and manifest.skipped
        if with_bad_samples and "wids" in wanted and wanted != set(DEFAULT_READERS):
            raise ShardkitError(
                f"wids cannot read {folder.location}, whose tars hold samples that the index "
                "leaves out. `shardkit pack` makes clean shards of them."
            )
        if with_bad_samples and wanted != {"dali"}:
            warn(
                f"The tars in {folder.location} hold samples that the index leaves out. Of the "
                "other readers only DALI will pass over them, and wids, which checks the counts, "
                "gets no index. `shardkit pack` makes clean shards."
            )
        if "open_clip" in wanted:
            yield folder, companions.OPEN_CLIP_NAME, companions.open_clip_sizes(manifest)
        if "wids" in wanted and not with_bad_samples:
            yield folder, companions.WIDS_NAME, companions.wids_index(manifest)
        if "dali" in wanted:
            index = index_in(folder)
            with progress.bar(f"Listing {split}".strip(), len(manifest.shards), " shards") as bar:
                for shard, start, stop in index.by_shard(0, index.samples):
                    yield folder, companions.dali_name(shard.name), _dali(index, shard, start, stop)
                    bar.update()


def _dali(index: Index, shard: Shard, start: int, stop: int) -> bytes:
    index.check_shard(shard)
    records, manifest = index.records(start, stop), index.manifest
    plain = "options" in manifest.origin and manifest.fields[1:] in ([], ["cls"])
    plain &= all(each.fields == manifest.fields for each in manifest.earlier)
    samples = _as_packed(manifest, start, records) if plain else _as_read(index, start, records)
    lines = [f"v1.2 {shard.samples}"]
    for members in samples:
        words = [(tar.split_name(name)[1], at, size, name) for name, at, size in members]
        # The format has no quoting, and DALI only reports the name.
        lines.append(" ".join(re.sub(r"\s", "_", str(word)) for each in words for word in each))
    return os.fsencode("\n".join(lines) + "\n")


def _as_packed(manifest: Manifest, first: int, records: np.ndarray) -> Iterator[list[Member]]:
    """With only an image and a label, the index says where they are: no shard need be read."""
    rows = records[["offset", "image_size", "label"]].tolist()
    for number, (offset, size, label) in enumerate(rows, first):
        image = f"{number:010d}.{manifest.fields[0]}", offset + tar.BLOCK, size
        cls = f"{number:010d}.cls", image[1] + tar.stored_size(size), len(str(label))
        yield [image, cls][: len(manifest.fields)]


def _as_read(index: Index, first: int, records: np.ndarray) -> Iterator[list[Member]]:
    fields = set(index.manifest.fields)
    samples = index.scan(first, first + len(records), lambda span: list(tar.members(span)))
    for offset, members in zip(records["offset"].tolist(), samples, strict=True):
        kept = (member for member in members if tar.split_name(member[0])[1] in fields)
        yield [(name, offset + at, size) for name, at, size in kept]


def _write(
    folder: Folder, name: str, data: bytes, overwrite: bool, permissions: Permissions | None
) -> None:
    with contextlib.suppress(FileNotFoundError):
        if folder.size(name) == len(data) and folder.read(name, 0, len(data)) == data:
            return
        if not overwrite:
            raise ShardkitError(
                f"{folder.describe(name)} exists, and differs from what would be written. Add "
                "--overwrite to replace it."
            )
    with folder.writing(name) as file:
        if permissions:
            permissions.give_to(file.fileno())
        file.write(data)
