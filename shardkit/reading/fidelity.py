"""Whether a recipe suits the size that its dataset was packed at.

Mostly the manifest tells. Else a few runs of the index do, which are the same on every rank.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.format.manifest import Manifest
from shardkit.imaging import crops
from shardkit.imaging.augment.translate import Padding, Scaling, translate
from shardkit.imaging.crops import Crop
from shardkit.reading.contents.composition import Component, Composition
from shardkit.storage.store import Unavailable

_REPACKING_KINDS = ("python", "webdataset")  # of source: an earlier pack may have shrunk these


class _Unseen(Exception):
    """A transform does what we cannot follow, before any crop or resize."""


def check_recipe(source: Composition, views: Sequence[Crop | None], transform: Any) -> str | None:
    """Raises UsageError, or returns what to warn of. `transform` follows each view's crop."""
    concern = None
    for crop in views:
        with contextlib.suppress(_Unseen):
            first = crop or _first_crop(transform)
            for component in source.components:
                if first:
                    _check_enough_pixels(component, first)
                if not (first and crops.resizes(first)):
                    concern = _check_scale(component, first) or concern
    return concern


def _check_enough_pixels(component: Component, crop: Crop) -> None:
    manifest = component.index.manifest
    if not manifest.original_sizes or _needed_side(crop) <= _least_shrunk_side(manifest):
        return
    stored, original = _sizes(component)
    shrunk = stored[(original > stored).any(axis=1)]
    if not len(shrunk):
        return
    kept = shrunk.min(axis=1)
    needed = kept * crops.enlargement(crop, shrunk[:, 1], shrunk[:, 0])
    if (lacking := needed >= kept + 1 - 1e-6).any():  # less is rounding
        size = math.ceil(needed[lacking].max() - 1e-6)
        raise UsageError(
            f"The recipe needs a short side of {size:,} pixels, and "
            f"{component.index.store.location} was shrunk to {kept[lacking].min():,} from larger "
            f"pictures. Pack those again with --size {size} or --size 0, or pass upscale=True to "
            "make do with what was kept."
        )


def _check_scale(component: Component, crop: Crop | None) -> str | None:
    """For a recipe that does not resize, and so shows things as large as they are stored."""
    manifest = component.index.manifest
    size, images = manifest.training_size, manifest.index
    if not size or min(images.max_width, images.max_height) <= size:
        return None
    if not (_sizes(component)[0].min(axis=1) > size).any():
        return None
    cause = (
        f"{component.index.store.location} was kept larger than the training split's {size:,} "
        "pixels, so without a resize things look larger than in training."
    )
    rest = "pack all splits with one --size, or pass upscale=True if that is meant."
    if crop:
        raise UsageError(
            f"{cause} Give the crop resize={size}, or put Resize({size}) before it. Or {rest}"
        )
    return f"{cause} Give it a crop with resize={size}, {rest}"


def _sizes(component: Component) -> tuple[np.ndarray, np.ndarray]:
    try:
        return component.some_sizes
    except DataError as error:  # damage is for the reads that meet it to report
        if isinstance(error.__cause__, Unavailable):
            raise
        return np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64)


def _least_shrunk_side(manifest: Manifest) -> float:
    """No picture that was shrunk has a shorter side."""
    options = manifest.origin.get("options")
    if isinstance(options, dict) and options.get("kind") not in _REPACKING_KINDS:
        return manifest.packed_size or math.inf
    return min(manifest.index.min_width, manifest.index.min_height)


def _needed_side(crop: Crop) -> float:
    """A short side that is enough for a picture of any shape."""
    if isinstance(crop, crops.Buckets):
        return max(map(max, crop.shapes))
    return float(crops.enlargement(crop, np.ones(1), np.ones(1))[0])


def _first_crop(transform: Any) -> Crop | None:
    """One that takes as many pixels as the transform's first crop or resize. Raises _Unseen."""
    library = sys.modules.get("albumentations")
    try:
        if library and isinstance(transform, library.BasicTransform | library.BaseCompose):
            return next(_albumentations_crops(library, transform), None)
        for part in translate([] if transform is None else transform):
            if isinstance(native := part.native, Scaling):
                return crops.RandomCrop(1, resize=native.size)
            if isinstance(native, Crop):
                return native
            if isinstance(native, Padding):
                raise _Unseen
    except Exception:  # it is the caller's code, which may hold anything
        raise _Unseen from None
    return None


def _albumentations_crops(library: Any, step: Any) -> Iterator[Crop]:
    kind = type(step)
    if isinstance(step, library.ImageOnlyTransform | library.HorizontalFlip | library.VerticalFlip):
        return
    if step.p < 1:
        raise _Unseen
    if kind is library.Compose:
        for each in step.transforms:
            yield from _albumentations_crops(library, each)
    elif kind is library.Resize:
        yield crops.Resize((step.height, step.width))
    elif kind in (library.CenterCrop, library.RandomCrop):
        yield crops.CenterCrop((step.height, step.width))
    elif kind is library.RandomResizedCrop:
        yield crops.RandomResizedCrop(tuple(step.size), tuple(step.scale))
    elif kind is library.SmallestMaxSize:
        yield crops.CenterCrop(1, resize=int(np.min(step.max_size)))
    elif kind is library.LongestMaxSize:
        yield crops.Letterbox(int(np.min(step.max_size)))
    else:
        raise _Unseen
