"""The loaders that augment.py compares, each set up as its own documentation advises.

Each takes a recipe's name, a folder with the same pictures as `files` and as `shards`, and a number
of cores. It gives the sizes of its batches without end.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peer_loaders import shards
from torchvision import transforms
from torchvision.datasets import ImageFolder

from shardkit import IMAGENET, RandomCrop, RandomResizedCrop, Reader
from shardkit.bench.recipes.standard import STANDARD

MEAN, STD = IMAGENET
# A `transform` that does nothing, after a crop to 224 or on 32 px pictures.
IDLE = ("idle_transform", "idle_transform_32")
SMALL = ("cifar", "cifar_uint8", "idle_transform_32")
# albumentations has no RandAugment or TrivialAugment. Nor has FFCV, which also lacks hue and blur.
RACES = {
    "trivial_augment": ["dataloader"],
    "deit": ["dataloader"],
    "rand_augment": ["dali"],
    "simclr": ["dataloader", "albumentations"],
    "dino": ["dataloader", "albumentations"],
    "cifar": ["dataloader", "albumentations", "ffcv"],
    "cifar_uint8": ["ffcv"],  # as in FFCV's own example, which leaves normalising to the GPU
    "idle_transform": ["no_transform"],
    "idle_transform_32": ["dataloader"],
}


def batch_size(recipe: str) -> int:
    return 256 if recipe in SMALL else 16 if recipe in ("simclr", "dino") else 64


def for_ever(loader: Iterable[Any]) -> Iterator[int]:
    return (len(labels) for _ in itertools.count() for _, labels in loader)


def with_workers(dataset: Any, recipe: str, cores: int) -> Iterator[int]:
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)  # no pause between epochs
    loader = torch.utils.data.DataLoader(
        dataset, batch_size(recipe), sampler=sampler, num_workers=cores
    )
    return for_ever(loader)


def each_view(views: list[Any], call: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    return lambda image: [call(view, image) for view in views]


def shardkit(recipe: str, folder: Path, cores: int, **changes: Any) -> Iterator[int]:
    options: dict[str, Any] = {"shuffle": True, "seed": 0, "device": "cpu", "threads": cores}
    if recipe in IDLE:
        options["crop"] = None if recipe in SMALL else RandomResizedCrop(224, flip=True)
        options["transform"] = lambda image: image
    elif recipe == "cifar_uint8":
        options["crop"] = RandomCrop(32, padding=4, flip=True)
    else:
        options["views"] = STANDARD[recipe](transforms)
    return for_ever(Reader(folder / "shards", batch_size(recipe), **(options | changes)))


def no_transform(recipe: str, folder: Path, cores: int) -> Iterator[int]:
    return shardkit(recipe, folder, cores, transform=None)


def dataloader(recipe: str, folder: Path, cores: int) -> Iterator[int]:
    # It cannot collate PIL images.
    views = [np.array] if recipe in IDLE else STANDARD[recipe](transforms)
    transform = each_view(views, lambda view, image: view(image))
    return with_workers(ImageFolder(folder / "files", transform), recipe, cores)


def albumentations(recipe: str, folder: Path, cores: int) -> Iterator[int]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the internet for a newer version
    import albumentations as A
    import cv2

    def view(crop: Any, *steps: Any) -> Any:
        return A.Compose([crop, A.HorizontalFlip(), *steps, A.Normalize(MEAN, STD), A.ToTensorV2()])

    def contrastive(crop: Any, jitter: Any, kernel: int, blur: float, *last: Any) -> Any:
        colours = A.ColorJitter(*jitter, p=0.8), A.ToGray(p=0.2)
        return view(crop, *colours, A.GaussianBlur((kernel, kernel), (0.1, 2.0), p=blur), *last)

    def dino(size: int, scale: tuple[float, float], blur: float, *last: Any) -> Any:
        crop = A.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC)
        return contrastive(crop, (0.4, 0.4, 0.2, 0.1), 9, blur, *last)

    views = {
        "simclr": [contrastive(A.RandomResizedCrop((224, 224)), (0.8, 0.8, 0.8, 0.2), 23, 0.5)] * 2,
        "dino": [
            dino(224, (0.4, 1), 1.0),
            dino(224, (0.4, 1), 0.1, A.Solarize(p=0.2)),
            *[dino(96, (0.05, 0.4), 0.5)] * 8,
        ],
        "cifar": [view(A.Compose([A.Pad(4), A.RandomCrop(32, 32)]))],
    }[recipe]
    cv2.setNumThreads(0)
    transform = each_view(views, lambda view, image: view(image=image)["image"])
    dataset = ImageFolder(
        folder / "files", transform, loader=lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB)
    )
    return with_workers(dataset, recipe, cores)


def dali(recipe: str, folder: Path, cores: int) -> Iterator[int]:
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    @pipeline_def(
        batch_size=batch_size(recipe), num_threads=cores, device_id=None, enable_conditionals=True
    )
    def graph() -> Any:
        jpegs, labels = fn.readers.webdataset(
            paths=shards(folder / "shards"), ext=["jpg", "cls"], random_shuffle=True
        )
        crops = fn.decoders.image_random_crop(  # decodes the region alone
            jpegs, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        width = 224 * fn.random.uniform(values=[-1.0, 1.0])  # a negative size flips for free
        images = fn.resize(crops, resize_x=width, resize_y=224, interp_type=types.INTERP_LINEAR)
        images = rand_augment(images, 2, 9, shape=(224, 224), interp_type=types.INTERP_LINEAR)
        levels = {"mean": [255 * each for each in MEAN], "std": [255 * each for each in STD]}
        return fn.crop_mirror_normalize(images, output_layout="HWC", **levels), labels

    pipeline = graph()
    pipeline.build()
    return (len(pipeline.run()[0]) for _ in itertools.count())


def ffcv(recipe: str, folder: Path, cores: int) -> Iterator[int]:
    """It has no PNG, so it reads bare pixels from a file of its own, as its CIFAR example does."""
    from ffcv import fields
    from ffcv import transforms as F
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    beton = folder / "pictures.beton"
    if not beton.exists():
        columns = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
        writer = DatasetWriter(str(beton), columns, num_workers=cores)
        writer.from_indexed_dataset(ImageFolder(folder / "files"))
    normalize = F.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
    pipelines = {
        "image": [
            decoders.SimpleRGBImageDecoder(),
            F.RandomTranslate(padding=4),
            F.RandomHorizontalFlip(),
            *([] if recipe == "cifar_uint8" else [normalize]),
            F.ToTensor(),
        ],
        "label": [decoders.IntDecoder(), F.ToTensor()],
    }
    order = OrderOption.RANDOM
    return for_ever(Loader(str(beton), batch_size(recipe), cores, order=order, pipelines=pipelines))


LOADERS = {
    each.__name__: each for each in (shardkit, no_transform, dataloader, albumentations, dali, ffcv)
}
