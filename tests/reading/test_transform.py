"""`transform`: its results, its randomness, its failures and its processes."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import torch
from pictures import write_dataset
from PIL import Image, ImageOps
from torchvision import transforms

from shardkit import (
    IMAGENET,
    CenterCrop,
    DataError,
    Dataset,
    RandomResizedCrop,
    Reader,
    ShardkitError,
    UsageError,
)

CROP = CenterCrop(16)
Views = collections.namedtuple("Views", "plain mirrored")


def read(dataset, transform, batch_size=16, **options):
    with Reader(dataset, batch_size, transform=transform, **{"crop": CROP, **options}) as reader:
        return list(reader)


def on_sample(dataset, index, action):
    """A transform that acts on one sample, which it knows by its pixels."""
    target = Dataset(dataset)[index].image()
    return lambda image: action() if np.array_equal(image, target) else image


def draws(image):
    return np.array([random.random(), np.random.rand(), torch.rand(()).item()])


def children():
    return set(psutil.Process().children())


@pytest.mark.parametrize("dtype", [None, "float32", "float16", "bfloat16"])
def test_a_pil_result_is_delivered_as_if_there_were_no_transform(uneven, dtype):
    options = {
        "crop": RandomResizedCrop((20, 28), flip=True),
        "normalize": dtype and IMAGENET,
        "dtype": dtype,
        "shuffle": True,
        "device": "cpu",
        "fields": "txt",
        "buffer_bytes": 100_000,  # batches span windows
    }
    plain, mirrored = read(uneven, None, **options), read(uneven, ImageOps.mirror, **options)
    for expected, batch in zip(plain, mirrored, strict=True):
        assert batch.images.dtype == expected.images.dtype
        assert torch.equal(batch.images, expected.images.flip(-1))
        assert torch.equal(batch.labels, expected.labels)
        assert torch.equal(batch.indices, expected.indices)
        assert batch.fields == expected.fields


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_a_torchvision_pipeline_gives_what_it_gives_by_itself(tmp_path, extension):
    dataset = write_dataset(tmp_path, [9], extension=extension)
    steps = [transforms.Resize((20, 20)), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    pipeline = transforms.Compose(steps)
    (batch,) = read(dataset, pipeline, crop=None, device="cpu")
    expected = [pipeline(Image.fromarray(sample.image())) for sample in Dataset(dataset)]
    assert torch.equal(batch.images, torch.stack(expected))


@pytest.mark.parametrize("device, kind", [(None, np.ndarray), ("cpu", torch.Tensor)])
def test_views_are_stacked_one_by_one(uneven, device, kind):
    def views(image):
        pixels = np.asarray(image)
        small = [torch.tensor(pixels[:4, :4]).permute(2, 0, 1), image.convert("L")]
        more = {"sum": int(pixels.sum()), "name": "x", "wide": pixels.astype(np.uint16)}
        return Views(image, ImageOps.mirror(image)), small, more

    expected = read(uneven, None)[-1].images
    pair, small, more = read(uneven, views, device=device)[-1].images
    assert (type(pair), type(small), type(pair.plain), type(more["sum"])) == (
        Views,
        list,
        kind,
        kind,
    )
    assert np.array_equal(pair.plain, expected)
    assert np.array_equal(pair.mirrored, expected[..., ::-1])
    assert np.array_equal(small[0], expected[..., :4, :4])
    assert small[1].shape == expected.shape
    assert more["sum"].tolist() == expected.sum((1, 2, 3)).tolist()
    assert more["name"] == ["x"] * len(expected)
    assert np.array_equal(more["wide"], expected.transpose(0, 2, 3, 1))


def test_results_of_different_sizes_are_a_list(uneven):
    pictures = [each for batch in read(uneven, np.asarray, crop=None) for each in batch.images]
    for picture, sample in zip(pictures, Dataset(uneven), strict=True):
        assert np.array_equal(picture, sample.image())


def test_odd_results_arrive_whole(uneven):
    scratch = np.zeros(1)

    def odd(image):
        scratch[0] = total = int(np.sum(image))
        parts = [("a", np.array(total)), ("b", np.array(-total))]
        halves = torch.full((2,), 0.5, dtype=torch.bfloat16, requires_grad=True)
        return scratch, dict(parts[:: 1 if total % 2 else -1]), np.empty((0, 4)), halves

    totals = read(uneven, None)[0].images.sum((1, 2, 3)).tolist()
    reused, named, nothing, halves = read(uneven, odd, device="cpu")[0].images
    assert reused.flatten().tolist() == named["a"].tolist() == (-named["b"]).tolist() == totals
    assert nothing.shape == (16, 0, 4)
    assert torch.equal(halves, torch.full((16, 2), 0.5, dtype=torch.bfloat16))


def test_an_empty_batch_has_the_others_form(tmp_path):
    dataset = write_dataset(tmp_path, [1])
    (batch,) = read(dataset, lambda image: (image, np.ones(5, "f4"), 1), rank=1, world_size=2)
    assert [view.shape for view in batch.images] == [(0, 3, 16, 16), (0, 5), (0,)]
    assert (batch.labels.shape, batch.labels.dtype) == ((0,), np.int64)


def test_a_batch_is_the_callers(uneven):
    options = {"crop": CenterCrop(96, 96), "batch_size": 4}
    with Reader(uneven, transform=lambda image: image, **options) as reader:
        kept = [batch.images[1:2] for step, batch in enumerate(reader) if step % 3 == 0]
        list(reader)
    for images, expected in zip(kept, read(uneven, None, **options)[::3], strict=True):
        assert np.array_equal(images, expected.images[1:2])


def test_draws_depend_on_seed_epoch_and_sample_alone(uneven):
    def by_sample(epoch=0, batch_size=16, **options):
        with Reader(uneven, batch_size, transform=draws, **options) as reader:
            reader.set_epoch(epoch)
            return {
                index: tuple(row)
                for batch in reader
                for index, row in zip(batch.indices.tolist(), batch.images.tolist(), strict=True)
            }

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = by_sample(threads=1)
    assert by_sample(threads=3, batch_size=5, shuffle=True) == first
    assert by_sample(rank=0, world_size=2) | by_sample(rank=1, world_size=2) == first
    values = np.array([list(run.values()) for run in (first, by_sample(1), by_sample(seed=1))])
    assert len(np.unique(values)) == values.size
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_timms_randaugment_resumes_identically(uneven):
    import timm.data

    pipeline = timm.data.create_transform(
        32, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel"
    )
    options = {"shuffle": True, "transform": pipeline, "device": "cpu"}
    with Reader(uneven, 16, threads=2, **options) as reader:
        batches = iter(reader)
        next(batches), next(batches)
        state = reader.state_dict()
        expected = [*batches, *reader]
    with Reader(uneven, 16, threads=1, **options) as resumed:
        resumed.load_state_dict(state)
        for batch, other in zip([*resumed, *resumed], expected, strict=True):
            assert torch.equal(batch.images, other.images)


def test_the_callers_modes_and_threads_stay_out_of_the_worker(uneven):
    def multiply(image):
        return (torch.ones(300, 300) @ torch.ones(300, 300)).sum(0)

    expected = multiply(None)  # starts an OpenMP pool, which does not survive a fork
    with torch.inference_mode(), torch.autocast("cpu"):
        images = read(uneven, multiply, device="cpu", timeout=30)[0].images
    assert torch.equal(images[0], expected)


def test_an_exception_names_the_sample_and_keeps_its_traceback(uneven):
    def look_up():
        return {}["colour"]

    delivered = []
    with Reader(uneven, 10, transform=on_sample(uneven, 45, look_up)) as reader:
        for _ in range(2):  # the reader is still usable
            with pytest.raises(ShardkitError) as caught:
                delivered.extend(reader)
            assert len(delivered) == 4
            delivered.clear()
    for words in ("sample 45 ('class5/45.jpg')", "shard-000002.tar", "KeyError: 'colour'"):
        assert words in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError)
    assert 'return {}["colour"]' in "".join(traceback.format_exception(caught.value))


class Fussy(Exception):
    def __init__(self, one, two):  # pickles, but does not unpickle
        super().__init__(one + two)


def throw(error):
    raise error


@pytest.mark.parametrize(
    "action, words",
    [
        (lambda: throw(Fussy("no ", "good")), "Fussy: no good"),
        (lambda: throw(ValueError(threading.Lock())), "ValueError"),
        (lambda: throw(StopIteration()), "StopIteration"),
        (lambda: throw(EOFError()), "EOFError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: None, "returned None"),
        (lambda: threading.Lock(), "cannot pickle"),
        (lambda: (np.ones(1), np.ones(1)), "a sequence of 2 where sample 40 gave an array"),
        (lambda: torch.ones(1, dtype=torch.bfloat16), "NumPy has no bfloat16"),
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9.*memory"),
    ],
)
def test_every_way_of_failing_is_an_error(uneven, action, words):
    before = children()
    with pytest.raises(ShardkitError, match=f"sample 45 .*shard-000002.tar.*{words}"):
        read(uneven, on_sample(uneven, 45, action), 10, crop=None)
    assert children() <= before


def test_normalize_is_an_error_with_tensors(uneven):
    with pytest.raises(ShardkitError, match="`normalize` and `dtype` apply to PIL images"):
        read(uneven, transforms.ToTensor(), normalize=IMAGENET)


def test_a_stuck_transform_times_out_and_says_where(uneven):
    def dawdle():
        time.sleep(1000)

    with pytest.raises(ShardkitError, match=r"sample 45 .*has not returned") as caught:
        read(uneven, on_sample(uneven, 45, dawdle), crop=None, timeout=1.5)
    assert "in dawdle" in str(caught.value.__cause__)


def test_the_timeout_is_for_one_sample(tmp_path):
    dataset = write_dataset(tmp_path, [16])
    assert read(dataset, lambda image: time.sleep(0.15) or image, threads=1, timeout=1.5)


def test_a_worker_killed_from_outside_is_an_error(uneven):
    before = children()
    with Reader(uneven, 4, transform=np.asarray, crop=CROP, threads=2) as reader:
        list(reader)
        (children() - before).pop().kill()
        with pytest.raises(ShardkitError, match="signal 9"):
            for _ in range(100):
                list(reader)


def test_damage_is_still_a_data_error(copy):
    shard = copy / "shard-000001.tar"
    data = bytearray(shard.read_bytes())
    data[700] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DataError, match=r"sample 40 .*shard-000001.tar.*checksum"):
        read(copy, np.asarray)


def test_spawned_workers_give_the_same_batches(uneven, monkeypatch):
    shift = 3

    def transform(image):
        return np.asarray(image) + (shift + random.random() + np.random.rand())

    expected, before = read(uneven, transform), children()
    monkeypatch.setenv("SHARDKIT_START_METHOD", "spawn")
    for batch, other in zip(read(uneven, transform, threads=2), expected, strict=True):
        assert np.array_equal(batch.images, other.images)
    assert children() <= before
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent"):
        read(uneven, lambda image: lock and image)


def script(dataset, body):
    """A fresh interpreter, with no `__main__` guard."""
    head = f"""
import gc, os, signal, sys, threading, time, numpy as np, psutil, shardkit
def make(transform=lambda image: np.asarray(image, "f4"), **options):
    options = dict(crop=shardkit.CenterCrop(128, 128), threads=2, transform=transform, **options)
    return shardkit.Reader({str(dataset)!r}, 8, **options)
me = psutil.Process()
"""
    return [sys.executable, "-c", head + textwrap.dedent(body)]


def run(dataset, body):
    done = subprocess.run(script(dataset, body), capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_it_needs_no_torch_and_no_shared_memory_and_prints_once(uneven):
    body = """
        sys.modules["torch"] = None
        print("before")
        reader = make()
        assert sum(len(batch.images) for batch in reader) == 103
        assert len(me.children()) == 2
        for process in (me, *me.children()):
            assert "rw-s" not in open(f"/proc/{process.pid}/maps").read()
            assert not [file for file in process.open_files() if "/dev/shm" in file.path]
        """
    assert run(uneven, body) == "before\n"


def test_torch_is_seeded_when_the_transform_is_first_to_import_it(uneven):
    body = """
        def draw(image):
            import torch
            return torch.rand(1)
        reader = make(draw)
        assert np.array_equal(next(iter(reader)).images, next(iter(reader)).images)
        assert "torch" not in sys.modules
        """
    run(uneven, body)


def test_a_daemonic_parent_and_a_passing_thread_may_start_workers(uneven):
    body = """
        import multiprocessing
        def count():
            reader = make()
            thread = threading.Thread(target=lambda: next(iter(reader)))
            thread.start(), thread.join()
            print(sum(len(batch.images) for batch in reader), flush=True)
        child = multiprocessing.get_context("fork").Process(target=count, daemon=True)
        child.start(), child.join()
        """
    assert run(uneven, body) == "103\n"


def test_abandoned_readers_and_iterators_leave_nothing(uneven):
    body = """
        def usage():
            return threading.active_count(), me.num_fds(), me.children()
        before = usage()
        for _ in range(20):
            next(iter(make()))
        assert usage() == before
        reader = make()
        for _ in range(100):
            next(iter(reader))
        stuck = make(lambda image: time.sleep(1000))
        batches = iter(stuck)
        time.sleep(0.3)
        reader.close(), stuck.close()
        assert usage() == before
        """
    run(uneven, body)


def test_memory_does_not_grow(uneven):
    body = """
        reader = make()
        def after(epochs):
            for _ in range(epochs):
                for batch in reader:
                    pass
            return sum(each.memory_info().rss for each in (me, *me.children()))
        early, late = after(10), after(50)  # 1 GB of results
        assert late - early < 12e6, (early, late)
        """
    run(uneven, body)


def test_a_signal_that_the_parent_handles_does_not_end_the_workers(uneven):
    body = """
        os.setsid()
        signal.signal(signal.SIGTERM, lambda *_: print("warned", flush=True))
        reader = make()
        list(reader)
        os.killpg(0, signal.SIGTERM)
        assert len(list(reader)) == 13
        """
    assert run(uneven, body) == "warned\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill"])
def test_no_worker_outlives_its_parent(uneven, ending, method):
    body = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hold_the_gil(image):
            os.write(1, b"stuck\\n")
            sum(range(10**15))
        batches = iter(make(hold_the_gil))
        input() if {ending == "exit"} else next(batches)
        """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, "SHARDKIT_START_METHOD": method}
    with subprocess.Popen(
        script(uneven, body), text=True, start_new_session=True, env=environment, **pipes
    ) as parent:
        try:
            assert parent.stdout.readline() == parent.stdout.readline() == "stuck\n"
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)
            elif ending == "kill":
                parent.kill()
            # The workers hold the pipes too, so these end only once all of them are gone.
            _, errors = parent.communicate("\n" if ending == "exit" else None, timeout=30)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert parent.returncode == {"exit": 0, "ctrl-c": -2, "kill": -9}[ending]
    assert errors.count("Traceback") == (ending == "ctrl-c")
