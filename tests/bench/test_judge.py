from collections import OrderedDict

import numpy as np
import pytest

from shardkit.bench.findings import (
    BenchOptions,
    Findings,
    Measurement,
    RecipeRates,
    Timeline,
    TimelinePoint,
)
from shardkit.bench.judge import judge, judge_epochs, later_rate


def second(images=0, reads=1, timeline=None):
    return Measurement("", 1, images, 1, reads, 1.0, 0, [], timeline)


def findings(read, decode, seek_share=0.9, uncached=0.0, kind="folder", images=60_000, **options):
    main = "random" if kind == "folder" else "reader"
    return Findings(
        "data", kind, BenchOptions(**options), images, "exact", 6 * 10**9, 10**9, uncached,
        reads={main: second(read), "seeks": second(reads=1 / seek_share)},
        decoding={"cpu": second(decode)},
    )  # fmt: skip


def three_epochs(timeline, images):
    found = findings(100, 800, images=images, epochs=3)
    found.epochs = second(timeline=timeline)
    return judge_epochs(found)


def timeline(pace, memory, images=30_000):
    """`pace` and `memory` are functions of the images read so far."""
    counts = np.arange(0, images + 1, 100)
    seconds = np.cumsum([0, *(100 / pace(count) for count in counts[:-1])])
    rows = zip(seconds, counts, strict=True)
    return Timeline([TimelinePoint(at, n, n, memory(n), 0, 0, at) for at, n in rows])


@pytest.mark.parametrize(
    ("read", "decode", "seek_share", "limit"),
    [(116, 800, 0.9, "seeks"), (400, 800, 0.1, "bandwidth"), (900, 800, 0.9, "decoding")],
)
def test_the_bottleneck(read, decode, seek_share, limit):
    verdict = judge(findings(read, decode, seek_share))
    assert verdict.bottleneck == limit and limit in verdict.text[0]
    assert verdict.first_epoch_s == 60_000 / min(read, decode)


@pytest.mark.parametrize(("rate", "words"), [(120, "bound by seeks"), (3000, "seeks cost little")])
def test_an_order_of_ones_own(rate, words):
    found = findings(9000, 4000, 0.1, kind="dataset")
    found.reads["scattered"] = second(rate)
    assert any(words in sentence for sentence in judge(found).text)


def test_sorted_data_is_bound_by_seeks():
    found = findings(110, 4000, 1 / 120, uncached=1.0, kind="dataset")
    found.is_sorted, found.reads["scattered"] = True, second(110)
    verdict = judge(found)
    assert verdict.bottleneck == "seeks" and "pack it with a shuffle" in verdict.text[-1]


def with_recipe(read, crop, recipe, native=True, kind="dataset", uncached=1.0):
    found = findings(read, crop, 0.1, uncached, kind, recipe="my code.py:train")
    found.recipe = RecipeRates(1, native, {"cpu": second(recipe)})
    return found


@pytest.mark.parametrize(
    ("found", "limit", "remedy"),
    [
        (with_recipe(500, 8000, 1000), "bandwidth", "faster storage"),
        (with_recipe(500, 8000, 1000, uncached=0.0), "bandwidth", "recipe lighter"),
        (with_recipe(9000, 8000, 5000), "decoding", "smaller --size"),
        (with_recipe(9000, 8000, 8100), "decoding", "smaller --size"),
        (with_recipe(5000, 8000, 1000), "augmentation", 'device="cuda" or make the recipe lighter'),
        (with_recipe(5000, 8000, 300, native=False), "augmentation", "rest as `transform=`"),
        (with_recipe(5000, 800, 300, kind="folder"), "augmentation", "pack it"),
    ],
)
def test_the_bottleneck_with_a_recipe(found, limit, remedy):
    verdict = judge(found)
    assert verdict.bottleneck == limit and f"bottleneck is {limit}" in verdict.text[0]
    assert remedy in verdict.text[-1] and 0 <= found.augmentation_share < 1
    rate = min(found.storage.images_per_s, found.recipe.decoding["cpu"].images_per_s)
    assert verdict.first_epoch_s == 60_000 / rate


def test_a_recipe_is_judged_on_the_device_that_runs_it_fastest():
    found = with_recipe(50_000, 8000, 5000)
    found.decoding["gpu"] = second(40_000)
    assert judge(found).bottleneck == "decoding"
    found.recipe.decoding["gpu"] = second(10_000)
    verdict = judge(found)
    assert "10,000 images/s with the recipe and 40,000 with a bare crop" in verdict.text[0]
    assert "75%" in verdict.text[0] and "cuda" not in verdict.text[-1]
    assert verdict.next_command == "shardkit bench-io data --recipe 'my code.py:train' --epochs 2"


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
    verdict = judge(findings(read, 800, uncached=uncached))
    assert verdict.stall_expected == stall and words in verdict.text[1]


def test_shards_that_do_not_fit_stream_evenly():
    verdict = judge(findings(2000, 5000, 0.1, 1.0, "dataset", target=3000))
    assert not verdict.stall_expected and verdict.first_epoch_s == verdict.later_epoch_s
    assert "faster storage" in verdict.text[-1]


@pytest.mark.parametrize(("target", "feeds"), [(50, (1, 1)), (500, (0, 1)), (900, (0, 0))])
def test_the_target(target, feeds):
    verdict = judge(findings(100, 800, target=target))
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
    run = three_epochs(
        timeline(lambda n: 100 if 19_000 <= n < 20_000 else 900, lambda n: 1e9), 10_000
    )
    assert [epoch.stall for epoch in run.each] == [False, True, False]
    assert run.each[1].end_images_per_s == pytest.approx(100)
    assert not run.growing_memory


def test_a_slow_start_and_buffers_that_fill_are_not_flagged():
    line = timeline(lambda n: 50 if n < 500 else 900, lambda n: min(n, 3000) * 2e5)
    run = three_epochs(line, 10_000)
    assert not run.stall and not run.growing_memory


def test_a_leak_is_flagged_unless_the_run_is_too_short_to_tell():
    assert three_epochs(timeline(lambda n: 900, lambda n: 1e8 + n * 1e4), 10_000).growing_memory
    short = three_epochs(timeline(lambda n: 900, lambda n: n * 1e6, 600), 200)
    assert short.memory_growth_mb is None and not short.growing_memory
