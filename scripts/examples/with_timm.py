"""Run timm's own training script on packed datasets, with its recipe run natively.

    torchrun --nproc-per-node 8 with_timm.py train.py --data-dir packed --val-split val --model ...

train.py is in timm's repository. All its flags work as before, except for those in UNSUPPORTED.
"""

import inspect
import runpy
import sys
from typing import Any

import timm.data

from shardkit import Reader

UNSUPPORTED = "num_aug_repeats", "num_aug_splits", "re_split", "input_size_choices"


def create_dataset(name: str, root: str, split: str, seed: int = 0, **_: Any) -> tuple[str, int]:
    return f"{root}/{split}", seed


def create_loader(
    dataset: tuple[str, int], batch_size: int, is_training: bool, **options: Any
) -> Reader:
    path, seed = dataset
    if refused := [name for name in UNSUPPORTED if options.get(name)]:
        sys.exit(f"A Reader cannot stand in for timm's loader with {refused[0]}.")
    names = inspect.signature(timm.data.create_transform).parameters.keys() & options.keys()
    recipe = timm.data.create_transform(is_training=is_training, **{n: options[n] for n in names})
    order = {"shuffle": is_training, "seed": seed, "drop_last": is_training}
    return Reader(path, batch_size, augment=recipe, device=options["device"], **order)


if __name__ == "__main__":
    timm.data.create_dataset, timm.data.create_loader = create_dataset, create_loader
    sys.argv = [*sys.argv[1:], "--no-prefetcher"]  # the reader normalises, erases and uploads
    runpy.run_path(sys.argv[0], run_name="__main__")
