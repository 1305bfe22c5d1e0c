"""`pack --append`: new shards beside the old ones, and a manifest that lists both.

    target      the datasets in DEST, and which split of the source goes to which
    classes     the source's labels, in the dataset's numbers
    sifting     telling new samples from known ones
    recheck     packing a known sample again, to compare it with the stored one
    addition    the files of one split's append
    growing     all splits in turn, under the lock
    rehearsal   `--dry-run`
    repair      `--repair`, for a dataset that has grown

No file that the old manifest relies on is changed, so the append happens at the moment when the
manifest is replaced, and a reader that is open notices nothing.
"""

from shardkit.packing.append.growing import grow
from shardkit.packing.append.rehearsal import rehearse
from shardkit.packing.append.target import Target, find_target

__all__ = ["Target", "find_target", "grow", "rehearse"]
