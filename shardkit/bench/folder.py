"""Measuring a folder of images."""

import contextlib
import math
import mmap
import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from shardkit.bench import cold, epochs
from shardkit.bench import folder_probes as probes
from shardkit.bench.dataset_probes import PAGE
from shardkit.bench.estimate import estimate_packed
from shardkit.bench.findings import Findings
from shardkit.bench.listing import Listing
from shardkit.bench.options import BenchOptions
from shardkit.bench.trial import FORK, Runner, Trial
from shardkit.errors import ShardkitError
from shardkit.imaging.convert import BadImage, decode_rgb
from shardkit.storage.machine import usable_cores
from shardkit.text import counted

_INODE_BYTES = 1200  # what Linux keeps in memory for a file, besides its pages
_SAMPLE_FILES, _SAMPLE_BYTES = 256, 128 << 20


def measure_folder(
    folder: str, listing: Listing, options: BenchOptions, runner: Runner, estimate: bool
) -> Findings:
    cores = usable_cores()
    workers = max(options.ranks, cores)
    order = random.Random(0).sample(listing.files, len(listing.files))

    def at_random(name: str, size: int, readers: int, seconds: float) -> Trial:
        """Each probe goes on to files that the others have not looked up."""
        trial = runner.run(name, partial(probes.read_at_random, order, size), readers, seconds)
        if not trial.bytes:
            raise ShardkitError(
                f"Cannot measure {runner.path}: its images are empty or cannot be opened, such as "
                f"{order[0]}. Check their permissions."
            )
        used = int(trial.images)
        order[:] = order[used:] + order[:used]
        return trial

    pages = at_random("4 kB at random", PAGE, options.ranks, options.brief_seconds)
    tested = list(order)
    storage = at_random("files at random", -1, options.ranks, options.seconds)
    reads = {"random": storage}
    if workers > options.ranks:  # an SSD or a network needs many reads at once to show its speed
        reads["workers"] = at_random("files at random", -1, workers, options.brief_seconds)
    fastest = max(trial.images_per_s for trial in reads.values())
    reads["seeks"] = pages
    sample = _sample(runner.path, tested, options.brief_seconds)
    work = partial(probes.read_in_order, listing.files)
    reads["in_order"] = runner.run("files in disk order", work, 1, options.brief_seconds)
    name = f"Pillow, {counted(cores, 'process', 'processes')}"
    work = partial(probes.decode_in_memory, sample)
    decoding = runner.run(name, work, cores, options.brief_seconds)

    file_bytes = storage.bytes / storage.images
    footprint = max(file_bytes + mmap.PAGESIZE / 2, mmap.PAGESIZE) + _INODE_BYTES
    room, doubt = options.cache_room(), cold.doubt(storage, folder)
    findings = Findings(
        path=runner.path,
        kind="folder",
        images=listing.total,
        count=listing.count,
        bytes=round(listing.total * file_bytes),
        cache_room=room,
        uncached=None if room is None else max(1 - room / (listing.total * footprint), 0),
        cold=doubt is None,
        storage=storage,
        fastest_images_per_s=fastest,
        seek_share=min(storage.reads_per_s / pages.reads_per_s, 1),
        reads=reads,
        decoding={"cpu": decoding},
        notes=[doubt] if doubt else [],
    )
    if listing.unreadable:
        findings.notes.append(f"{counted(listing.unreadable, 'folder')} could not be listed.")
    if estimate:
        mb_per_s = max(reads["in_order"].mb_per_s, storage.mb_per_s)
        findings.packed = estimate_packed(sample, listing.total, mb_per_s, options, runner)
    if options.epochs:
        cached = options.memory / footprint if options.memory else math.inf
        cold.chill_files(listing.files)
        loop = partial(probes.read_epochs, listing.files, options.epochs, cached, FORK.Value("q"))
        trial = runner.run("epochs", loop, workers, points=epochs.timeline_points(options.epochs))
        findings.epochs = epochs.analyse(trial.timeline, listing.total, options.epochs, 1)
    return findings


def _sample(path: str, files: Sequence[str], seconds: float) -> list[bytes]:
    """The first files that decode."""
    sample: list[bytes] = []
    deadline = time.monotonic() + seconds
    for name in files[:_SAMPLE_FILES]:
        with contextlib.suppress(OSError, BadImage):
            data = Path(name).read_bytes()
            decode_rgb(data)
            sample.append(data)
        if len(sample) >= 8 and (
            time.monotonic() > deadline or sum(map(len, sample)) > _SAMPLE_BYTES
        ):
            break
    if not sample:
        raise ShardkitError(
            f"Cannot measure {path}: none of the files that were tried is a readable image, such "
            f"as {files[0]}. Check that they are whole."
        )
    return sample
