"""Device and pinned memory over a soak, and after closing."""

import time
from collections.abc import Iterator

import torch
from bench.gpu.bench import Bench
from bench.gpu.report import Result, checked

from shardkit import IMAGENET, RandomResizedCrop, Reader

_MB = 1 << 20
_NOISE = 16 * _MB  # the driver takes memory in steps of 2 MiB, for events too


def check_memory(bench: Bench) -> Iterator[Result]:
    def open_reader(decoder: str) -> Reader:
        crop = RandomResizedCrop(bench.side, flip=True)
        batch = bench.assorted_count // 3
        return bench.reader(bench.assorted, batch, decoder=decoder, crop=crop, normalize=IMAGENET)

    for decoder, seconds in (("gpu", 4 * bench.seconds), ("cpu", bench.seconds)):
        with open_reader(decoder) as reader:  # kernels and libraries stay loaded once used
            _epoch(reader)
        before = _on_device(bench)
        with open_reader(decoder) as reader:
            for _ in range(5):
                _epoch(reader)
            levels, deadline = [_in_use(bench, reader)], time.monotonic() + seconds
            while time.monotonic() < deadline:
                _epoch(reader)
                levels.append(_in_use(bench, reader))
        after = _on_device(bench)

        first = levels[0]
        growth = {name: max(level[name] for level in levels) - first[name] for name in first}
        yield checked(
            f"{decoder} decoder stays flat",
            growth["held"] == growth["pinned"] == 0 and max(growth.values()) <= _NOISE,
            epochs=len(levels),
            **{f"{name}_mb": round(first[name] / _MB) for name in ("held", "pinned")},
            outside_torch_mb=round(
                (first["driver"] - before["driver"] - first["torch"] + before["torch"]) / _MB
            ),
            **{f"{name}_growth_mb": round(value / _MB, 1) for name, value in growth.items()},
            source=bench.driver_bytes()[1],
        )
        left = {name: after[name] - before[name] for name in before}
        yield checked(
            f"{decoder} decoder gives it back",
            max(left.values()) <= _NOISE,
            **{f"{name}_left_mb": round(value / _MB, 1) for name, value in left.items()},
        )


def _epoch(reader: Reader) -> None:
    for _ in reader:
        pass


def _on_device(bench: Bench) -> dict[str, int]:
    bench.synchronize()
    return {"torch": torch.cuda.memory_reserved(bench.index), "driver": bench.driver_bytes()[0]}


def _in_use(bench: Bench, reader: Reader) -> dict[str, int]:
    stats = reader.stats()
    return _on_device(bench) | {"held": stats["device_bytes"], "pinned": stats["pinned_bytes"]}
