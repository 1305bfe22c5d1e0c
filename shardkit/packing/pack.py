"""`pack`, the public function: its arguments become options, and system errors become ours."""

import dataclasses
import errno
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from shardkit.errors import ShardkitError
from shardkit.format.stored import StoredDataset
from shardkit.packing.config import read_config
from shardkit.packing.destination import Destination, Target
from shardkit.packing.job import run_job
from shardkit.packing.opening import AnySource, Location, title_of
from shardkit.packing.options import NAMES, make_options
from shardkit.packing.result import PackedDataset, PackResult
from shardkit.progress import Progress
from shardkit.storage import StorageOptions

__all__ = ["PackResult", "PackedDataset", "pack"]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Arguments = ParamSpec("Arguments")


def _with_config(function: Callable[Arguments, PackResult]) -> Callable[Arguments, PackResult]:
    """Fill in the config file's options, and None for those that are not given.

    Only from outside can `size=256` be told from no size.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **given: Any) -> PackResult:
        from_file = read_config(given["config"]) if given.get("config") else {}
        given |= {name: value for name, value in from_file.items() if given.get(name) is None}
        given = dict.fromkeys(NAMES) | given
        return function(*arguments, **given)

    return call


@_with_config
def pack(
    source: AnySource,
    dest: Location,
    *,
    size: int = 256,
    quality: int = 90,
    format: str | None = None,
    interpolation: str = "bicubic",
    shard_size: int | str = 256_000_000,
    seed: int = 0,
    shuffle: bool = True,
    kind: str | None = None,
    classes: Location | None = None,
    labels: Location | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    masks: Location | None = None,
    boxes: Location | None = None,
    box_classes: Location | Sequence[str] | None = None,
    drawn_on: str | None = None,
    max_errors: int | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    parallel_reads: bool | None = None,
    append: bool = False,
    overwrite: bool = False,
    repair: bool = False,
    dry_run: bool = False,
    config: Location | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> PackResult:
    """Resize and shuffle the images of `source` into tar shards in `dest`.

    This is the command `shardkit pack`. If it is stopped, the same call carries on.

    Example:
        result = shardkit.pack("photos", "out", size=384, shard_size="1GB")
        print(result.samples, result.skipped)

    Args:
        source: A folder, archive, list, WebDataset, parquet, TFRecord, RecordIO, LMDB or array.
            It may be a URL. Or samples, as docs/python.md describes: an iterable of dicts with an
            "image", a Hugging Face or torch dataset, or a `Dataset`, which keeps its bytes unless
            a `size` or a `format` is given. A pack of samples cannot carry on.
        dest: A new or empty folder, or an s3:// or gs:// URL.
        size: The short side. Nothing is enlarged, and 0 keeps every size.
        quality: Of JPEG and WebP, 1 to 100.
        format: "jpeg", "png" or "webp". By default JPEG, or PNG for raw pixels.
        interpolation: "nearest", "box", "bilinear", "bicubic" or "lanczos".
        shard_size: The size that shards stay near or under: bytes, or a text such as "256MB".
        seed: Of the shuffle.
        shuffle: Whether to shuffle across all shards.
        kind: The kind of source. By default it is detected.
        classes: A file of class names in label order, or a dataset that has them.
        labels: Labels kept apart from the images: a devkit, a CSV or an array.
        image_column: The column, array or member with the image.
        label_column: The column, array or member with the label.
        encoding: Of lists and class lists that are not Unicode, such as "cp1251".
        masks: A folder, an archive or a pattern of masks that are named as their images are. Or
            the column, member or key that holds them.
        boxes: COCO's JSON, or the folder of Pascal VOC's or YOLO's files. `labels` takes them too.
        box_classes: The names of the boxes' labels in order: a list, a file or a dataset.
        drawn_on: "raw" or "upright": whether masks and boxes were drawn before or after an EXIF
            orientation was applied, where no size tells.
        max_errors: Fail past this many bad files. By default 100 or 1%, whichever is more.
        workers: Ray workers; 0 runs without Ray. By default one per core, unless the job is small.
        ray_address: Run on this Ray cluster.
        parallel_reads: Let all workers read, which is bad for a hard disk. On for a cluster.
        append: Add the samples whose keys `dest` does not have yet, with its own options.
        overwrite: Replace a dataset in `dest`.
        repair: Rebuild the damaged files of `dest`.
        dry_run: Write nothing, and return what was understood as the result's `preview`.
        config: Options in a TOML, YAML or JSON file. Arguments override it.
        progress: Whether to show progress. By default, on a terminal only.
        storage_options: fsspec's options, for a URL.
        options: Any other name is a UsageError.
    """
    named = {name: value for name, value in locals().items() if name in NAMES}
    checked, destination = make_options(named | options), Destination(dest, storage_options)
    try:
        if target := Target.find(destination, checked, storage_options):
            checked = target.own_options(named)
        elif size is None and isinstance(source, StoredDataset):
            checked = dataclasses.replace(checked, size=0)
        return run_job(source, destination, checked, Progress(progress), storage_options, target)
    except MemoryError:
        raise ShardkitError(
            f"There is not enough memory to pack {title_of(source)}. With more, or with fewer "
            "--workers, the same command carries on from the finished work."
        ) from None
    except OSError as error:
        if isinstance(error, ShardkitError):
            raise
        full = error.errno in _NO_ROOM
        raise ShardkitError(
            f"Cannot pack into {destination.location}: {error.strerror or error}"
            + (f" ({error.filename})." if error.filename and not full else ".")
            + (" Make room," if full else " Put that right,")
            + " and the same command carries on from the finished work."
        ) from error
