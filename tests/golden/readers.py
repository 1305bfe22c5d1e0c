"""Readers of the stored datasets. `states-N.json` has a state of version N for each, from within an
epoch, and the batches that followed it until the end of the next."""

import warnings
from pathlib import Path

from shardkit import Buckets, Dataset, RandomResizedCrop, Reader, mix

HERE = Path(__file__).parent


def reader(name):
    first, grown, shapes = (Dataset(HERE / each) for each in ("v1", "v2", "geometry"))
    buckets = Buckets([(3, 4), (2, 4), (1, 3)], flip=True)
    dataset, options = {
        "plain": (first, {"shuffle": True}),
        "unshuffled mix": (mix([first, grown], [0.5, 0.5], samples=7), {}),
        "selection out of order": (first.select([9, 2, 11, 4, 0, 7, 5]), {}),
        "rare bucket": (
            shapes.weighted([6, 1, 4]),
            {"shuffle": True, "drop_last": True, "crop": buckets},
        ),
    }[name]
    with warnings.catch_warnings(action="ignore"):
        return Reader(dataset, 2, **{"crop": RandomResizedCrop(2, flip=True), **options})
