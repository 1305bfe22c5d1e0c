"""A training recipe, and how a Reader and a DataLoader's workers would each run it.

Its bare crop is that of its largest view, in uint8, so normalising counts as augmentation. A recipe
that crops in Python or not at all has RandomResizedCrop(224) as its bare crop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardkit.errors import UsageError
from shardkit.format.manifest import IndexSummary
from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.augment.translate import NoNativeForm
from shardkit.imaging.crops import Crop, RandomResizedCrop

CROP = 224


@dataclass(frozen=True)
class Recipe:
    name: str
    arguments: dict[str, Any]  # a Reader's


@dataclass(frozen=True)
class Workload:
    """What the probes do with each picture of one path."""

    recipe: Recipe | None
    crop: Crop  # the bare crop: the recipe's largest, or else the usual one
    arguments: dict[str, Any]  # a Reader's, for the whole recipe
    views: int = 1
    on_pil: Callable[[Any], Any] | None = None  # the recipe, if it can run on a PIL image
    needs_crop: bool = False  # whether the recipe has none, and so follows the bare crop
    not_native: str = ""  # why it had to become a `transform`
    crops: tuple[Crop | None, ...] = ()  # of the recipe's own views

    @property
    def native(self) -> bool:
        return self.arguments.get("transform") is None


def workload(recipe: Recipe | None, images: IndexSummary | None = None) -> Workload:
    """For a dataset with those `images`, or without them for a folder."""
    side = min(CROP, images.max_width, images.max_height) if images else CROP
    usual = RandomResizedCrop(side, flip=True)
    if recipe is None:
        return Workload(None, usual, {"crop": usual})
    try:
        return _fit(recipe, usual, images)
    except UsageError as error:
        raise UsageError(f"--recipe {recipe.name}: {error}") from None


def _fit(recipe: Recipe, usual: RandomResizedCrop, images: IndexSummary | None) -> Workload:
    given = recipe.arguments
    crop, transform, views = given.get("crop"), given.get("transform"), given.get("views")
    if not isinstance(views, list | tuple | None) or not isinstance(crop, Crop | None):
        raise UsageError("`views` must be a list of pipelines, and `crop` one of shardkit's crops.")
    if not (transform is None or callable(transform)):
        raise UsageError(f"`transform` must be callable, not {transform!r}.")
    pipelines = views or [[] if given.get("augment") is None else given["augment"]]
    chains = [_steps(each) + [transform] * (transform is not None) for each in pipelines]
    on_pil = None
    if crop is None and all(callable(step) for chain in chains for step in chain):
        on_pil = partial(_run, chains)
    levels = given.get("normalize"), given.get("dtype")
    try:
        found = [Augmentation.gather(each, crop, *levels, _one_shape(images)) for each in pipelines]
    except UsageError as error:
        if on_pil is None or levels != (None, None) or given.get("masks") or given.get("boxes"):
            raise
        reason = error.reason if isinstance(error, NoNativeForm) else str(error)
        return Workload(
            recipe, usual, {"transform": on_pil}, len(pipelines), on_pil, not_native=reason
        )

    crops = [each.crop for each in found if each.crop]
    if 0 < len(crops) < len(found):
        raise UsageError(
            "a list of pipelines is taken for views, and only some of these crop. If they are the "
            'parts of one pipeline, give them as {"augment": [...]}.'
        )
    arguments, needs_crop = dict(given), not crops and transform is None
    if needs_crop:
        arguments["crop"] = RandomResizedCrop(usual.size)  # the recipe may have a flip
    if any(each.levels.dtype == "bfloat16" for each in found):
        arguments["device"] = "cpu"  # NumPy has no such type
    largest = max(crops, key=lambda each: each.shape[0] * each.shape[1], default=usual)
    own = () if needs_crop else tuple(each.crop for each in found)
    return Workload(recipe, largest, arguments, len(pipelines), on_pil, needs_crop, crops=own)


def _steps(pipeline: Any) -> list[Any]:
    if isinstance(pipeline, list | tuple):
        return [step for part in pipeline for step in _steps(part)]
    if isinstance(pipeline, type):
        raise UsageError(f"{pipeline.__name__} is a class. Pass a step: {pipeline.__name__}(...).")
    return [pipeline]


def _run(chains: list[list[Callable[[Any], Any]]], image: Any) -> Any:
    views = []
    for chain in chains:
        view = image
        for step in chain:
            view = step(view)
        if view is None or callable(view):
            raise UsageError(
                f"The recipe was called with a picture, and returned a {type(view).__name__}. A "
                "function that makes a pipeline must need no arguments."
            )
        views.append(view)
    return views[0] if len(views) == 1 else tuple(views)


def _one_shape(images: IndexSummary | None) -> tuple[int, int] | None:
    if images and (images.min_height, images.min_width) == (images.max_height, images.max_width):
        return images.max_height, images.max_width
    return None
