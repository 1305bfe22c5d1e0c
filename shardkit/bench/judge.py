"""What the measurements mean, as figures and in plain words."""

import math
import os
import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardkit.bench.findings import BATCH_SIZE, Findings, Timeline
from shardkit.text import byte_size, counted, duration, figure

_SEEK_BOUND = 0.5  # of the storage's time
_AUGMENTATION_BOUND = 0.5  # of the time that decoding with the recipe takes
_STALL_RATIO = 0.5
_STALL_SECONDS = 0.5  # anything shorter is noise, and costs nothing
_GROWTH_BYTES, _GROWTH_SHARE = 32e6, 0.05
_WARM_UP_BATCHES = 8  # a reader's buffers fill during the first few


@dataclass(frozen=True)
class EpochPace:
    seconds: float
    images_per_s: float
    start_images_per_s: float  # over the first half of the images
    end_images_per_s: float  # over the last tenth
    process_mb: float  # at the end
    stall: bool


@dataclass(frozen=True)
class EpochsVerdict:
    each: list[EpochPace]
    memory_growth_mb: float | None  # over the second half; None if the run was too short to tell
    growing_memory: bool

    @property
    def stall(self) -> bool:
        return any(epoch.stall for epoch in self.each)


@dataclass(frozen=True)
class Verdict:
    bottleneck: str  # with a cold cache: "seeks", "bandwidth", "decoding" or "augmentation"
    fits_in_memory: bool | None
    stall_expected: bool
    first_epoch_s: float
    later_epoch_s: float
    first_epoch_feeds_target: bool | None
    feeds_target: bool | None  # in later epochs
    next_command: str
    text: list[str]


def judge(found: Findings, others: Sequence[Findings] = ()) -> Verdict:
    """Reading and decoding overlap, so the slower of them sets the pace."""
    read, decode = found.fastest_images_per_s, found.decode_images_per_s
    target, run = found.options.target, judge_epochs(found)
    storage_limit = "seeks" if found.seek_share > _SEEK_BOUND else "bandwidth"
    work_limit = "augmentation" if found.augmentation_share > _AUGMENTATION_BOUND else "decoding"
    bottleneck = work_limit if decode < read else storage_limit
    uncached = 1.0 if found.uncached is None else found.uncached
    first, later = min(read, decode), later_rate(read, decode, uncached)
    stall = 0 < uncached < 1 and first < _STALL_RATIO * min(read / uncached, decode)
    if run:  # better than any forecast
        first, *rest = (epoch.images_per_s for epoch in run.each)
        later = statistics.harmonic_mean(rest) if rest else later
    feeds = [None if target is None else rate >= target for rate in (first, later)]
    command = _next_command(found, others)

    text = [_bottleneck(found, bottleneck), _memory(found, stall), _epoch(found, first, later)]
    if "scattered" in found.reads:
        text.append(_any_order(found))
    if target is not None:
        text.append(_target(target, first, later))
    if run:
        text += _observed(run)
    if packed := found.packed:
        text.append(
            f"Estimate, from {counted(packed.sample, 'image')}: packed, this would take "
            f"{byte_size(packed.bytes)} and give about {figure(packed.images_per_s)} images/s from "
            f"a cold cache{' with the recipe' * bool(packed.recipe_images_per_s)}, or "
            f"{duration(found.images / packed.images_per_s)} an epoch."
        )
    limit = bottleneck if uncached else work_limit  # in later epochs
    if feeds[1] is not True and (found.kind == "dataset" or limit == "augmentation"):
        text.append(_remedy(found, limit))
    fits = None if found.uncached is None else not found.uncached
    times = found.images / first, found.images / later
    return Verdict(bottleneck, fits, stall, *times, feeds[0], feeds[1], command, text)


def later_rate(read: float, decode: float, uncached: float) -> float:
    """Images/s in a shuffled epoch after the first, when a share of the data cannot stay cached.

    Each miss evicts the file that was used longest ago, which this epoch has yet to read. So the
    number of uncached files among the unread never falls: with a share x of the epoch left, a read
    misses with probability uncached / x, and the last stretch misses every time.
    """
    if not uncached or decode <= read:
        return decode
    slow = min(uncached * decode / read, 1)  # the last part of the epoch, where storage limits
    return 1 / ((1 - slow) / decode + uncached * (1 + math.log(slow / uncached)) / read)


def judge_epochs(found: Findings) -> EpochsVerdict | None:
    """Look for a stall and for growing memory in whole epochs, if any were run."""
    if not found.epochs:
        return None
    timeline, images, epochs = found.epochs.timeline, found.images, found.options.epochs
    readers = found.options.ranks if found.kind == "dataset" else 1
    each = [_pace(timeline, number * images, images) for number in range(epochs)]
    done, memory = timeline.column("images") / (images * epochs), timeline.column("process_bytes")
    if images * epochs / 2 < _WARM_UP_BATCHES * BATCH_SIZE * readers:
        return EpochsVerdict(each, None, False)
    level = memory[: done.searchsorted(0.5) + 1].max()
    growth = float(np.median(memory[done >= 0.9]) - level)
    growing = growth > max(_GROWTH_BYTES, _GROWTH_SHARE * level)
    return EpochsVerdict(each, max(growth, 0) / 1e6, bool(growing))


def _pace(timeline: Timeline, first: int, images: int) -> EpochPace:
    start, half, tail, end = timeline.time_of(first + images * np.array([0, 0.5, 0.9, 1])).tolist()
    whole, early, late = (max(each, 1e-6) for each in (end - start, half - start, end - tail))
    early_rate, late_rate = 0.5 * images / early, 0.1 * images / late
    lost = late - 0.1 * images / early_rate
    stall = late_rate < _STALL_RATIO * early_rate and lost > _STALL_SECONDS
    memory = np.interp(end, timeline.column("seconds"), timeline.column("process_bytes"))
    return EpochPace(whole, images / whole, early_rate, late_rate, float(memory) / 1e6, stall)


def _bottleneck(found: Findings, bottleneck: str) -> str:
    read, decode = figure(found.fastest_images_per_s), figure(found.decode_images_per_s)
    if bottleneck in ("decoding", "augmentation"):
        if not found.recipe:
            return f"The bottleneck is decoding: {decode} images/s, while storage gives {read}."
        return (
            f"The bottleneck is {bottleneck}: {decode} images/s with the recipe and "
            f"{figure(found.crop_images_per_s)} with a bare crop, while storage gives {read}. "
            f"Augmentation takes {found.augmentation_share:.0%} of the work."
        )
    if bottleneck == "seeks":
        share = "nearly all" if found.seek_share > 0.95 else f"{found.seek_share:.0%}"
        cause = f"spends {share} of its time getting to the data"
    else:
        image_mb = found.bytes / found.images / 1e6
        cause = f"moves {figure(found.fastest_images_per_s * image_mb)} MB/s"
    return (
        f"The bottleneck is {bottleneck}: storage {cause} and gives {read} images/s, while "
        f"decoding{' with the recipe' * bool(found.recipe)} could take {decode}."
    )


def _any_order(found: Findings) -> str:
    if found.is_sorted:
        return "The samples lie sorted by class, so a shuffle reads each on its own."
    rate, lead = found.reads["scattered"].images_per_s, 'With a sampler or shuffle="full",'
    if rate < _SEEK_BOUND * min(found.fastest_images_per_s, found.decode_images_per_s):
        return f"{lead} cold reads are bound by seeks, at {figure(rate)} images/s."
    return f"{lead} cold reads give {figure(rate)} images/s, so seeks cost little."


def _memory(found: Findings, stall: bool) -> str:
    size = byte_size(found.bytes)
    if found.remote:
        return "Remote data is not kept in memory: every epoch reads it again, with no stall."
    if found.uncached is None or found.cache_room is None:
        return f"Whether its {size} fit in memory is unknown, so every epoch is taken to be cold."
    sizes = f"({size}; the page cache has room for {byte_size(found.cache_room)})"
    if not found.uncached:
        return f"The data fits in memory {sizes}, so expect no stall after the first epoch."
    spare = " with room to spare" if found.bytes <= found.cache_room else ""
    lead = f"The data does not fit in memory{spare} {sizes}"
    if stall:
        return (
            f"{lead}, so expect a stall: epochs start fast on cached files, and end at "
            f"{figure(found.fastest_images_per_s)} images/s. That is the disk, not a memory leak."
        )
    if found.kind == "dataset":
        return f"{lead}, so every epoch streams from storage: expect no stall at its end."
    if found.fastest_images_per_s >= _STALL_RATIO * found.decode_images_per_s:
        return f"{lead}, but storage is fast enough: expect no stall."
    return f"{lead}. So little stays cached that epochs are slow throughout, not just at the end."


def _epoch(found: Findings, first: float, later: float) -> str:
    about = "at least" if found.count == "at least" else "about"
    cold, warm = (duration(found.images / rate) for rate in (first, later))
    if later < 1.1 * first:
        return f"An epoch will take {about} {cold}."
    return f"The first epoch will take {about} {cold}, and later ones {warm}."


def _target(target: float, first: float, later: float) -> str:
    wanted = f"the target of {figure(target)} images/s"
    if first >= target:
        return f"At {figure(first)} images/s, that feeds {wanted}."
    if later >= target:
        return f"That feeds {wanted} only from the second epoch on, at {figure(later)}."
    return f"At {figure(later)} images/s, that does not feed {wanted}."


def _observed(run: EpochsVerdict) -> Iterator[str]:
    stalled = [(number, epoch) for number, epoch in enumerate(run.each, 1) if epoch.stall]
    if stalled:
        number, epoch = stalled[0]
        yield (
            f"Saw an epoch-end stall in {len(stalled)} of {counted(len(run.each), 'epoch')}: "
            f"epoch {number} fell from {figure(epoch.start_images_per_s)} to "
            f"{figure(epoch.end_images_per_s)} images/s."
        )
    elif len(run.each) == 1:
        yield "Saw no epoch-end stall, but it takes a warm cache to show one: try --epochs 2."
    else:
        yield f"Saw no epoch-end stall in {len(run.each)} epochs."
    if run.memory_growth_mb is None:
        yield "The run was too short to tell whether memory grows."
    elif run.growing_memory:
        yield f"Process memory is growing: by {run.memory_growth_mb:,.0f} MB in the second half."
    else:
        yield "Process memory stayed level."


def _remedy(found: Findings, limit: str) -> str:
    native = found.recipe is None or found.recipe.native
    gpu = ', decode on a GPU with device="cuda"' * (native and "gpu" not in found.decoding)
    if limit == "augmentation":
        if found.kind == "folder":
            return "To go faster, pack it, and give the recipe to a Reader as `augment=`."
        if not native:
            return (
                "To go faster, give the steps that have a native form as `augment=`, and only the "
                "rest as `transform=`; or use more cores."
            )
        return (
            f"To go faster, use more cores{gpu} or make the recipe lighter, with fewer or smaller "
            "views or fewer steps. Faster storage will not help."
        )
    if limit == "decoding":
        return f"To go faster, use more cores{gpu} or pack with a smaller --size."
    if limit == "seeks" and found.is_sorted:
        return "To go faster, pack it with a shuffle, so that it can be read in large pieces."
    if limit == "seeks":
        return "To go faster, move the dataset to storage with a shorter delay, such as an SSD."
    return "To go faster, use faster storage, or pack with a smaller --size or --quality."


def _next_command(found: Findings, others: Sequence[Findings]) -> str:
    if found.kind == "dataset":
        if found.epochs:
            return shlex.join(["shardkit", "verify", found.path])
        recipe = ["--recipe", found.options.recipe] if found.options.recipe else []
        return shlex.join(["shardkit", "bench-io", found.path, *recipe, "--epochs", "2"])
    for other in others:
        if other.kind == "dataset" and math.isclose(other.images, found.images, rel_tol=0.05):
            return _next_command(other, ())  # it looks as if it is packed already
    packed = os.path.abspath(os.path.expanduser(found.path))
    if os.path.basename(found.path.rstrip("/")) not in ("", ".", "..", "~"):
        packed = found.path.rstrip("/")
    return shlex.join(["shardkit", "pack", found.path, f"{packed}-packed"])
