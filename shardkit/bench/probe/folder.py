"""The probes of a folder of images."""

import contextlib
import io
import itertools
import math
import mmap
import os
import random
import sys
import tempfile
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from shardkit.bench.findings import Findings, Measurement, PackedEstimate, RecipeRates
from shardkit.bench.probe.dataset import PAGE, measure_decoding
from shardkit.bench.probe.eviction import evict, evict_files
from shardkit.bench.probe.listing import FolderListing
from shardkit.bench.probe.runner import FORK, ProbeRunner, Tally
from shardkit.bench.recipes.recipe import Workload, workload
from shardkit.errors import ShardkitError, UsageError
from shardkit.imaging.convert import BadImage, decode_rgb
from shardkit.packing.pack import pack
from shardkit.reading.dataset import Dataset, index_of
from shardkit.storage import page_cache
from shardkit.storage.machine import memory_for_cache, usable_cores
from shardkit.text import counted

_INODE_BYTES = 1200  # what Linux keeps in memory for a file, besides its pages
_SAMPLE_FILES, _SAMPLE_BYTES = 256, 128 << 20
_SWEEP_FILES, _SWEEP_BYTES = 128, 16 << 20

Load = Callable[[bytes], Any]


def measure_folder(
    listing: FolderListing, work: Workload, runner: ProbeRunner, estimate: bool
) -> Findings:
    """With `estimate`, also find out what packing would do for it."""
    options, cores = runner.options, usable_cores()
    workers = max(options.ranks, cores)
    order = random.Random(0).sample(listing.files, len(listing.files))

    def at_random(name: str, size: int, readers: int, seconds: float) -> Measurement:
        """Each probe goes on to files that the others have not looked up."""
        measured = runner.run(name, partial(read_at_random, order, size), readers, seconds)
        if not measured.bytes:
            raise ShardkitError(
                f"Cannot measure {runner.path}: its images are empty or cannot be opened, such as "
                f"{order[0]}. Check their permissions."
            )
        used = int(measured.images)
        order[:] = order[used:] + order[:used]
        return measured

    pages = at_random("4 kB at random", PAGE, options.ranks, options.brief_seconds)
    tested = list(order)
    storage = at_random("files at random", -1, options.ranks, options.seconds)
    reads = {"random": storage}
    if workers > options.ranks:  # an SSD or a network needs many reads at once to show its speed
        reads["workers"] = at_random("files at random", -1, workers, options.brief_seconds)
    reads["seeks"] = pages
    sample = _sample(runner.path, tested, options.brief_seconds)
    probe = partial(read_in_order, listing.files)
    reads["in_order"] = runner.run("files in disk order", probe, 1, options.brief_seconds)
    name = f"Pillow, {counted(cores, 'process', 'processes')}"

    def decode(load: Load) -> dict[str, Measurement]:
        probe = partial(decode_in_memory, list(sample.values()), load)
        return {"cpu": runner.run(name, probe, cores, options.brief_seconds)}

    load: Load = partial(_load_crop, work)
    decoding, recipe = decode(load), None
    if work.on_pil:
        load = partial(_load_with_recipe, work)
        recipe = RecipeRates(work.views, False, decode(load))

    file_bytes = storage.bytes / storage.images
    footprint = max(file_bytes + mmap.PAGESIZE / 2, mmap.PAGESIZE) + _INODE_BYTES
    room = options.memory or memory_for_cache()
    found = Findings(
        path=runner.path,
        kind="folder",
        options=options,
        images=listing.total,
        count=listing.count,
        bytes=round(listing.total * file_bytes),
        cache_room=room,
        uncached=None if room is None else max(1 - room / (listing.total * footprint), 0),
        reads=reads,
        decoding=decoding,
        recipe=recipe,
    )
    if listing.unreadable:
        runner.notes.append(f"{counted(listing.unreadable, 'folder')} could not be listed.")
    if estimate:
        with runner.optional():
            found.packed = _pack_sample(list(sample), work, found, runner)
    if options.epochs:
        cached = options.memory / footprint if options.memory else math.inf
        evict_files(listing.files)
        probe = partial(read_epochs, listing.files, load, options.epochs, cached, FORK.Value("q"))
        found.epochs = runner.run("epochs", probe, workers)
    return found


def _sample(path: str, files: Sequence[str], seconds: float) -> dict[str, bytes]:
    """The first files that decode."""
    sample: dict[str, bytes] = {}
    deadline = time.monotonic() + seconds
    for name in files[:_SAMPLE_FILES]:
        with contextlib.suppress(OSError, BadImage):
            data = Path(name).read_bytes()
            decode_rgb(data)
            sample[name] = data
        if len(sample) >= 8 and (
            time.monotonic() > deadline or sum(map(len, sample.values())) > _SAMPLE_BYTES
        ):
            break
    if not sample:
        raise ShardkitError(
            f"Cannot measure {path}: none of the files that were tried is a readable image, such "
            f"as {files[0]}. Check that they are whole."
        )
    return sample


def _pack_sample(
    files: Sequence[str], work: Workload, found: Findings, runner: ProbeRunner
) -> PackedEstimate:
    with tempfile.TemporaryDirectory(prefix="shardkit-") as scratch:
        source, dest = Path(scratch, "source"), Path(scratch, "packed")
        (source / "class").mkdir(parents=True)
        for number, file in enumerate(map(Path, files)):
            (source / "class" / f"{number}{file.suffix}").symlink_to(file.absolute())
        runner.run("packing a sample", partial(_pack, source, dest), 1)
        dataset = Dataset(dest)
        work = workload(work.recipe, index_of(dataset).manifest.index)
        decoding, recipe = measure_decoding(dataset, work, runner)
    image_bytes = index_of(dataset).manifest.size / len(dataset)
    mb_per_s = max(found.reads["in_order"].mb_per_s, found.storage.mb_per_s)
    size, read_rate = round(image_bytes * found.images), mb_per_s * 1e6 / image_bytes
    recipe_rate = recipe.decoding["cpu"].images_per_s if recipe else None
    return PackedEstimate(len(dataset), size, read_rate, decoding["cpu"].images_per_s, recipe_rate)


def _pack(source: Path, dest: Path, tally: Tally) -> None:
    """A probe, as it may start threads, and the parent has yet to fork."""
    with warnings.catch_warnings(action="ignore"):  # they would be about the sample's folder
        pack(source, dest, workers=0, progress=False)


def read_at_random(files: Sequence[str], size: int, tally: Tally) -> None:
    """Open and read one file after another, as ImageFolder does: `size` bytes, or all for -1.

    Evicting takes an open file. Doing it here, and not beforehand, leaves the cost of finding the
    file in the measurement, and leaves the files that are never reached alone.
    """
    tally.start()
    for path in files[tally.rank :: tally.ranks]:
        started = time.perf_counter()
        with contextlib.suppress(FileNotFoundError, PermissionError), io.FileIO(path) as file:
            opening = time.perf_counter() - started
            with tally.untimed():
                evict(file.fileno())
                if size > 0:
                    page_cache.request(file, 0, 0)  # turns read-ahead off
            started = time.perf_counter()
            length = len(file.read(size))
            tally.latencies.append(opening + time.perf_counter() - started)
            tally.add(1, length)


def read_in_order(files: Sequence[str], tally: Tally) -> None:
    """Sweep over neighbours, with many reads queued: as near to streaming as a folder comes."""
    tally.start()
    paths = iter(files)
    while True:
        with contextlib.ExitStack() as stack:
            with tally.untimed():
                group = _open_cold(paths, stack)
            if not group:
                return
            for file, size in group:
                page_cache.request(file, 0, size)
            tally.add(len(group), sum(len(file.readall()) for file, _ in group))


def _open_cold(paths: Iterator[str], stack: contextlib.ExitStack) -> list[tuple[io.FileIO, int]]:
    group: dict[int, tuple[io.FileIO, int]] = {}  # by inode, as links to one file are one read
    for path in itertools.islice(paths, _SWEEP_FILES):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            file = stack.enter_context(io.FileIO(path))
            evict(file.fileno())
            status = os.fstat(file.fileno())
            group[status.st_ino] = file, status.st_size
        if sum(size for _, size in group.values()) >= _SWEEP_BYTES:
            break
    return list(group.values())


def decode_in_memory(images: Sequence[bytes], load: Load, tally: Tally) -> None:
    _as_worker()
    load(images[0])
    tally.start()
    for data in itertools.islice(itertools.cycle(images), tally.rank, None):
        load(data)
        tally.add(1)


def read_epochs(
    files: Sequence[str], load: Load, epochs: int, cached: float, turn: Any, tally: Tally
) -> None:
    """Shuffle, read and decode, as a DataLoader's workers do. `turn` is their shared counter.

    Unless `cached` is infinite, only so many files stay in the page cache.
    """
    orders = (np.random.default_rng(epoch).permutation(len(files)) for epoch in range(epochs))
    cache: OrderedDict[int, None] = OrderedDict()  # every worker works out the same one
    _as_worker()
    tally.start()
    mine = _take(turn)
    for position, number in enumerate(itertools.chain.from_iterable(orders)):
        oldest = None
        if cached < math.inf:
            cache[number] = None
            cache.move_to_end(number)
            oldest = cache.popitem(last=False)[0] if len(cache) > cached else None
        if position == mine:
            data = b""
            with contextlib.suppress(FileNotFoundError, PermissionError, BadImage):
                with io.FileIO(files[number]) as file:
                    data = file.readall()
                load(data)
            if oldest is not None:
                with contextlib.suppress(OSError), io.FileIO(files[oldest]) as file:
                    page_cache.evict(file.fileno())
            tally.add(1, len(data))
            mine = _take(turn)


def _take(turn: Any) -> int:
    with turn.get_lock():
        turn.value += 1
        return int(turn.value) - 1


def _as_worker() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # as in a DataLoader's


def _load_crop(work: Workload, data: bytes) -> Image.Image:
    """ImageFolder's work: Pillow decodes it all, and resizes a crop of the average area."""
    image, (height, width) = _decode(data), work.crop.shape
    if work.recipe is None:
        height = width = min(height, *image.size)
    name = work.crop.interpolation.replace("random", "bilinear")
    crop = 0, 0, 0.7 * image.width, 0.7 * image.height
    return image.resize((width, height), Image.Resampling[name.upper()], crop)


def _load_with_recipe(work: Workload, data: bytes) -> None:
    assert work.on_pil
    image = _load_crop(work, data) if work.needs_crop else _decode(data)
    try:
        work.on_pil(image)
    except UsageError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"The recipe failed on a PIL image of {image.size}: {cause}") from None


def _decode(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=("JPEG", "PNG")).convert("RGB")
    except Exception:  # another format, or damage, which this raises as BadImage
        return Image.fromarray(decode_rgb(data))
