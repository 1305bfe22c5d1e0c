"""All that decides which bytes a process packs. A worker must have the driver's."""

import functools
import hashlib
import importlib.metadata
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import features

from shardkit.errors import ShardkitError
from shardkit.imaging import native
from shardkit.imaging.convert import turbo_library

PACKAGE = Path(__file__).parents[1]
_PILLOW_PARTS = ("pil", "libjpeg_turbo", "zlib", "webp", "libtiff", "jpg_2000", "avif")


@functools.cache
def this_build() -> dict[str, str | None]:
    """The version of each ingredient, or None if it is missing."""
    code = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("[_a-z]*.py")):
        code.update(path.read_bytes())
    supported = features.get_supported()
    return {
        "shardkit's code": code.hexdigest()[:12],
        "the C kernel": "built" if native.kernel else None,
        "turbojpeg": importlib.metadata.version("turbojpeg") if turbo_library() else None,
        **{
            "Pillow" if name == "pil" else f"Pillow's {name}": (
                features.version(name) if name in supported else None
            )
            for name in _PILLOW_PARTS
        },
    }


def run_on_build(build: Mapping[str, str | None], task: Callable[[], Any]) -> Any:
    """Run the task, if this process has the driver's `build`."""
    differences = [
        f"{name} is {ours or 'missing'} there and {build.get(name) or 'missing'} on the driver"
        for name, ours in this_build().items()
        if ours != build.get(name)
    ]
    if differences:
        raise ShardkitError(
            f"A Ray worker on {socket.gethostname()} has another build, in {PACKAGE}, and may "
            f"pack other bytes: {'; '.join(differences)}. Install the same on every node."
        )
    return task()
