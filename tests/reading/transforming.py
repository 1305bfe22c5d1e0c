"""What the tests of `transform` share."""

import psutil

from shardkit import CenterCrop, Reader

CROP = CenterCrop(16)


def read(dataset, transform, batch_size=16, **options):
    options = {"crop": CROP, "seed": 0, **options}
    with Reader(dataset, batch_size, transform=transform, **options) as reader:
        return list(reader)


def children():
    return set(psutil.Process().children())
