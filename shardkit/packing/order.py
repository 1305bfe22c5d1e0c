"""The packed order, as a key for each sample, and the cuts between shards."""

import hashlib
from dataclasses import dataclass

import numpy as np

from shardkit.plan.randomness import scramble


@dataclass(frozen=True)
class Order:
    """Samples are packed by rising key. Different numbers always have different keys."""

    salt: int | None  # None keeps the source's order

    @classmethod
    def of(cls, shuffle: bool, seed: int) -> "Order":
        salt = int.from_bytes(hashlib.sha256(b"%d" % seed).digest()[:8])
        return cls(salt if shuffle else None)

    def key(self, number: int) -> int:
        return number if self.salt is None else scramble(scramble(number) ^ self.salt)


def cut_shards(keys: np.ndarray, sizes: np.ndarray, shard_size: int) -> tuple[list[int], list[int]]:
    """The first key and the sample count of each shard: the fewest even ones that will do."""
    order = keys.argsort()
    ends = sizes[order].cumsum(dtype=np.int64)
    total = int(ends[-1])
    count = -(-total // shard_size)
    goals = np.array([total * shard // count for shard in range(count)], np.int64)
    firsts = np.unique(ends.searchsorted(goals, "right"))  # a huge sample can span two goals
    return keys[order[firsts]].tolist(), np.diff(firsts, append=len(keys)).tolist()
