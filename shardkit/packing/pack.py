"""`pack`, the public function: its arguments become options, and system errors become ours."""

import errno
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ParamSpec

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.stored import StoredDataset
from shardkit.option import Location
from shardkit.packing.config import read_config
from shardkit.packing.destination import Destination, Target
from shardkit.packing.job import PackedDataset, PackResult, run_job
from shardkit.packing.opening import AnySource, title_of
from shardkit.packing.options import OPTIONS, PackOptions, check_values
from shardkit.packing.publishing import remedy_for
from shardkit.packing.sizing import Sizing
from shardkit.progress import Progress
from shardkit.storage import StorageOptions

__all__ = ["PackResult", "PackedDataset", "pack"]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Keywords = ParamSpec("Keywords")


@dataclass
class _Arguments(PackOptions):
    """Its constructor's signature is `pack`'s."""

    source: AnySource
    dest: Location
    _: KW_ONLY
    config: Location | None = None
    progress: bool | None = None
    storage_options: StorageOptions = None


def _takes(
    arguments: Callable[Keywords, object],
) -> Callable[[Callable[..., PackResult]], Callable[Keywords, PackResult]]:
    """Spell out `**options`, for type checkers and for `help`.

    The function still sees only those that were given, and so can tell `size=256` from no size.
    """

    def decorate(function: Any) -> Any:
        parameters = dict(inspect.signature(arguments).parameters)
        for name, option in OPTIONS.items():
            annotation = option.accepts | None if option.default is None else option.accepts
            parameters[name] = parameters[name].replace(annotation=annotation)
        signature = inspect.signature(function)
        function.__signature__ = signature.replace(parameters=list(parameters.values()))
        described = "".join(f"\n    {name}: {option.help}" for name, option in OPTIONS.items())
        function.__doc__ = (inspect.getdoc(function) or "") + described
        return function

    return decorate


@_takes(_Arguments)
def pack(
    source: AnySource,
    dest: Location,
    *,
    config: Location | None = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> PackResult:
    """Resize and shuffle the images of `source` into tar shards in `dest`.

    This is the command `shardkit pack`. If it is stopped, the same call carries on. Each flag is a
    keyword, and docs/packing.md lists them.

    Example:
        result = shardkit.pack("photos", "out", size=384, shard_size="1GB")
        print(result.samples, result.skipped)

    Args:
        source: A folder, archive, list, WebDataset, parquet, Arrow, TFRecord, RecordIO, LMDB or
            array.
            It may be a URL. Or samples, as docs/python.md describes: an iterable of dicts with an
            "image", a Hugging Face or torch dataset, or a `Dataset`, which keeps its bytes unless
            a `size` or a `format` is given. A pack of samples cannot carry on. Hugging Face and
            torch datasets bring their class names. Pack each of their splits by a call of its own.
        dest: A new or empty folder, or an s3:// or gs:// URL.
        config: Options in a TOML, YAML or JSON file. Arguments override it.
        progress: Whether to show progress. By default, on a terminal only.
        storage_options: fsspec's options, for a URL.
    """
    given = (read_config(config) if config else {}) | check_values(options)
    if isinstance(source, StoredDataset) and source.pixels:
        if name := min(given.keys() & {"format", "range"}, default=""):
            raise UsageError(
                f"`{name}` is for 8-bit pictures, and this dataset's pixels are native and stay "
                f"so. Leave it out, or pack the dataset's own source with `{name}`."
            )
        given = {"pixels": "native"} | given
    checked, destination = PackOptions(**given), Destination(dest, storage_options)
    try:
        if target := Target.find(destination, checked, storage_options):
            checked = target.own_options(given)
        sizing, shown = Sizing(source, destination, checked, given, target), Progress(progress)
        return run_job(source, destination, checked, sizing, shown, storage_options, target)
    except MemoryError:
        raise ShardkitError(
            f"There is not enough memory to pack {title_of(source)}. With more, or with fewer "
            "--workers, the same command carries on from the finished work."
        ) from None
    except OSError as error:
        if isinstance(error, ShardkitError):
            raise
        full = error.errno in _NO_ROOM
        step = "Make room" if full else "Put that right"
        raise ShardkitError(
            f"Cannot pack into {destination.location}: {error.strerror or error}"
            + (f" ({error.filename})." if error.filename and not full else ".")
            + " "
            + (
                remedy_for(error)
                or f"{step}, and the same command carries on from the finished work."
            )
        ) from error
