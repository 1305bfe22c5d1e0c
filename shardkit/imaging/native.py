"""The C kernel, where it could be built and gives the right answers."""

import functools
import importlib
import platform
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardkit.errors import warn
from shardkit.imaging import known_answers

__all__ = ["crc32", "kernel", "warn_if_slow"]

_IS_ARM = platform.machine() in ("aarch64", "arm64")
INSTRUCTION_SETS = ("portable C", "NEON") if _IS_ARM else ("portable C", "AVX2", "AVX-512")

_BUILD_LOG = Path(__file__).with_name("_kernel.log")  # left by build.py if the build fails
_REINSTALL = "reinstall shardkit with `--no-cache-dir`"


def _load() -> tuple[Any, str]:
    """The kernel or None, and what the user should be told."""
    try:
        module = importlib.import_module("shardkit.imaging._kernel")
    except ImportError as error:
        cause = _BUILD_LOG.read_text(errors="replace") if _BUILD_LOG.exists() else error
        return None, (
            f"shardkit's C kernel is not available ({cause}), so Pillow does its work, several "
            f"times more slowly. For full speed put that right, and {_REINSTALL}. It needs a C "
            "compiler and the headers of libjpeg-turbo and zlib (Debian, Ubuntu: "
            "`apt install gcc libjpeg-dev zlib1g-dev`; macOS: `brew install jpeg-turbo`)."
        )
    try:
        best = module.set_simd(len(INSTRUCTION_SETS))
        usable = next((level for level in range(best, -1, -1) if _is_right(module, level)), -1)
    except (AttributeError, TypeError, ValueError) as error:  # as after `git pull` in a checkout
        return None, (
            f"shardkit's C kernel seems to be built from another version ({error}), so Pillow does "
            f"its work, several times more slowly. For full speed {_REINSTALL}."
        )
    if usable == best:
        return module, ""
    wrong = " and ".join(INSTRUCTION_SETS[usable + 1 : best + 1])
    return module if usable >= 0 else None, (
        f"shardkit's C kernel gives wrong results with {wrong}, probably through a fault of the "
        f"compiler that built it, so {INSTRUCTION_SETS[usable] if usable >= 0 else 'Pillow'} does "
        f"its work, more slowly. For full speed set CC to another compiler, and {_REINSTALL}."
    )


def _is_right(module: Any, level: int) -> bool:
    module.set_simd(level)
    return known_answers.answer_of(module) == known_answers.ANSWER


if TYPE_CHECKING:
    from shardkit.imaging import _kernel as kernel

    _concern = ""
else:
    kernel, _concern = _load()

crc32 = kernel.crc32 if kernel else zlib.crc32


@functools.cache
def warn_if_slow() -> None:
    """Tell the user, once, how to get full speed."""
    if _concern:
        warn(_concern)
