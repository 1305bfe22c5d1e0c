"""The C kernel, where it could be built."""

import functools
import warnings
import zlib

from shardkit.errors import ShardkitWarning

try:
    from shardkit.imaging import _kernel as kernel
except ImportError as error:
    kernel = None  # type: ignore[assignment]
    _cause = str(error)

__all__ = ["crc32", "kernel", "warn_if_missing"]

crc32 = kernel.crc32 if kernel else zlib.crc32


@functools.cache
def warn_if_missing() -> None:
    """Tell the user, once, how to get full speed."""
    if kernel is None:
        warnings.warn(
            f"shardkit's C kernel is not available ({_cause}), so Pillow does its work, several "
            "times more slowly. For full speed install a C compiler and the headers of "
            "libjpeg-turbo and zlib (Debian, Ubuntu: `apt install gcc libjpeg-dev zlib1g-dev`; "
            "macOS: `brew install jpeg-turbo`), then reinstall shardkit with `--no-cache-dir`.",
            ShardkitWarning,
            stacklevel=3,
        )
