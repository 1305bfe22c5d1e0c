from collections import OrderedDict

import numpy as np
import pytest

from shardkit.bench.epochs import analyse
from shardkit.bench.findings import Findings
from shardkit.bench.timeline import Point, Timeline
from shardkit.bench.trial import Trial
from shardkit.bench.verdict import judge, later_rate


def findings(read, decode, seek_share=0.9, uncached=0.0, kind="folder"):
    storage, cpu = (Trial("", 1, rate, 1, 1, 1.0, 0, [], Timeline()) for rate in (read, decode))
    return Findings(
        "data", kind, 60_000, "exact", 6 * 10**9, 10**9, uncached, True, storage, read, seek_share,
        reads={}, decoding={"cpu": cpu},
    )  # fmt: skip


def timeline(pace, memory, images=30_000):
    """`pace` and `memory` are functions of the images read so far."""
    counts = np.arange(0, images + 1, 100)
    seconds = np.cumsum([0, *(100 / pace(count) for count in counts[:-1])])
    rows = zip(seconds, counts, strict=True)
    return Timeline(Point(at, count, count, memory(count), 0, 0, at) for at, count in rows)


@pytest.mark.parametrize(
    ("read", "decode", "seek_share", "limit"),
    [(116, 800, 0.9, "seeks"), (400, 800, 0.1, "bandwidth"), (900, 800, 0.9, "decoding")],
)
def test_the_bottleneck(read, decode, seek_share, limit):
    verdict = judge(findings(read, decode, seek_share), None)
    assert verdict.bottleneck == limit and limit in verdict.text[0]
    assert verdict.first_epoch_s == 60_000 / min(read, decode)


@pytest.mark.parametrize(
    ("read", "uncached", "stall", "words"),
    [
        (100, 0.0, False, "fits in memory"),
        (100, 0.1, True, "expect a stall"),
        (100, 0.9, False, "slow throughout"),
        (5000, 0.1, False, "fast enough"),
        (100, None, False, "unknown"),
    ],
)
def test_whether_to_expect_a_stall(read, uncached, stall, words):
    verdict = judge(findings(read, 800, uncached=uncached), None)
    assert verdict.stall_expected == stall and words in verdict.text[1]


def test_shards_that_do_not_fit_stream_evenly():
    verdict = judge(findings(2000, 5000, 0.1, 1.0, "dataset"), 3000)
    assert not verdict.stall_expected and verdict.first_epoch_s == verdict.later_epoch_s
    assert "faster storage" in verdict.text[-1]


@pytest.mark.parametrize(("target", "feeds"), [(50, (1, 1)), (500, (0, 1)), (900, (0, 0))])
def test_the_target(target, feeds):
    verdict = judge(findings(100, 800), target)
    assert (verdict.first_epoch_feeds_target, verdict.feeds_target) == feeds


@pytest.mark.parametrize("uncached", [0.02, 0.1, 0.5, 1.0])
def test_the_epoch_time_agrees_with_a_simulated_cache(uncached):
    files, read, decode = 20_000, 100, 800
    random, cache, misses = np.random.default_rng(0), OrderedDict(), []
    for number in np.concatenate([random.permutation(files) for _ in range(2)]).tolist():
        misses.append(cache.pop(number, True))
        cache[number] = False
        if len(cache) > files * (1 - uncached):
            cache.popitem(last=False)
    per_stretch = np.reshape(misses[files:], (-1, 200)).sum(axis=1)
    seconds = np.maximum(per_stretch / read, 200 / decode).sum()
    assert later_rate(read, decode, uncached) == pytest.approx(files / seconds, rel=0.05)


def test_a_stall_is_found_in_its_epoch():
    run = analyse(
        timeline(lambda n: 100 if 19_000 <= n < 20_000 else 900, lambda n: 1e9), 10_000, 3, 1
    )
    assert [epoch.stall for epoch in run.epochs] == [False, True, False]
    assert run.epochs[1].end_images_per_s == pytest.approx(100)
    assert not run.growing_memory


def test_a_slow_start_and_buffers_that_fill_are_not_flagged():
    line = timeline(lambda n: 50 if n < 500 else 900, lambda n: min(n, 3000) * 2e5)
    run = analyse(line, 10_000, 3, 1)
    assert not run.stall and not run.growing_memory


def test_a_leak_is_flagged_unless_the_run_is_too_short_to_tell():
    assert analyse(timeline(lambda n: 900, lambda n: 1e8 + n * 1e4), 10_000, 3, 1).growing_memory
    short = analyse(timeline(lambda n: 900, lambda n: n * 1e6, 600), 200, 3, 1)
    assert short.memory_growth_mb is None and not short.growing_memory
