"""Well-known training recipes, as their authors have them.

Each gives the pipeline of each view. It is made of the steps in `T`: `torchvision.transforms`, or
`NATIVE`, which needs no torch and leaves normalising to the reader.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from shardkit import augment
from shardkit.imaging.crops import RandomCrop, RandomResizedCrop
from shardkit.imaging.levels import IMAGENET

NATIVE = SimpleNamespace(
    **{name: getattr(augment, name) for name in augment.__all__},
    RandomCrop=RandomCrop,
    RandomResizedCrop=RandomResizedCrop,
    InterpolationMode=SimpleNamespace(BILINEAR="bilinear", BICUBIC="bicubic"),
)


def _normalized(T: Any, *steps: Any, then: tuple[Any, ...] = ()) -> Any:
    to_floats = () if T is NATIVE else (T.ToTensor(), T.Normalize(*IMAGENET))
    return T.Compose([*steps, *to_floats, *then])


def trivial_augment(T: Any) -> list[Any]:
    """That of torchvision's ResNet-50 weights, version 2."""
    start = T.RandomResizedCrop(176), T.RandomHorizontalFlip()
    policy = T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR)
    return [_normalized(T, *start, policy, then=(T.RandomErasing(0.1),))]


def deit(T: Any) -> list[Any]:
    """Always in timm's steps."""
    from timm.data import create_transform

    policy: dict[str, Any] = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
    return [create_transform(224, is_training=True, **policy, re_prob=0.25, re_mode="pixel")]


def rand_augment(T: Any) -> list[Any]:
    start = T.RandomResizedCrop(224), T.RandomHorizontalFlip()
    return [_normalized(T, *start, T.RandAugment(2, 9, interpolation=T.InterpolationMode.BILINEAR))]


def simclr(T: Any) -> list[Any]:
    view = _normalized(
        T,
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([T.GaussianBlur(23)], p=0.5),
    )
    return [view, view]


def dino(T: Any) -> list[Any]:
    def view(size: int, scale: tuple[float, float], blur: float, *last: Any) -> Any:
        return _normalized(
            T,
            T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(9)], p=blur),
            *last,
        )

    whole = view(224, (0.4, 1), 1.0), view(224, (0.4, 1), 0.1, T.RandomSolarize(128, 0.2))
    return [*whole, *[view(96, (0.05, 0.4), 0.5)] * 8]


def cifar(T: Any) -> list[Any]:
    return [_normalized(T, T.RandomCrop(32, padding=4), T.RandomHorizontalFlip())]


STANDARD: dict[str, Callable[[Any], list[Any]]] = {
    recipe.__name__: recipe for recipe in (trivial_augment, deit, rand_augment, simclr, dino, cifar)
}
