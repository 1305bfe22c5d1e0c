"""Whether the disk has room for a pack or an index, asked as early as it can be told."""

import shutil

from tqdm import tqdm

from shardkit.errors import ShardkitError, warn
from shardkit.format import tar
from shardkit.packing.gather import LABEL_BYTES
from shardkit.packing.runs import Resized
from shardkit.storage import Folder, LocalStore


class Room:
    """On the disk of `work`, which will hold all that is written for `where`.

    It stops the work if the room is short even should the rest of the source take half as much as
    the part that has been seen, and warns if it is short should the rest be like that part.
    """

    def __init__(self, work: Folder, where: str) -> None:
        self._work, self._where = work, where
        self._next_share, self._warned = 0.0, False

    def is_due(self, share: float) -> bool:
        """With the first results, whenever they have doubled, and with all. No bucket fills."""
        return isinstance(self._work, LocalStore) and share >= self._next_share and share > 0

    def check(self, size: int, share: float) -> None:
        """This share of the source takes `size` bytes, those already in `work` included."""
        share = min(share, 1)
        self._next_share = min(2 * share, 1)
        usage = shutil.disk_usage(self._work.location)
        likely = size / share - sum(filter(None, self._work.entries().values()))
        if not usage.total or likely <= usage.free:  # some mounts tell no size
            return
        wanted, free = (tqdm.format_sizeof(each, "B") for each in (likely, usage.free))
        figures = f"about {wanted} more is needed in {self._where}, and {free} is free."
        if likely - size * (1 / share - 1) / 2 > usage.free:
            raise ShardkitError(
                f"There is not enough room: {figures} A dataset that is there stays until the new "
                "one is whole. Make room and run the same command again, or choose another disk."
            )
        if not self._warned:
            self._warned = True
            warn(
                f"Space looks short: {figures} If the disk fills, make room and run the same "
                "command again."
            )


def peak_bytes(resized: Resized) -> int:
    """Of these samples: their runs, and the shards that are made from those."""
    both = sum(int(run.table[each].sum()) for run in resized.runs for each in ("size", "payload"))
    return both + resized.samples * (tar.BLOCK + LABEL_BYTES)
