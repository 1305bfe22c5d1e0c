"""Reader(device="cuda") on a simulated GPU, against the CPU reader."""

import gc
import io
import sys
import threading

import numpy as np
import pytest
import torch
from support import recipes
from support.annotated import pair, write_scenes
from support.pictures import write_dataset
from support.simulated_gpu import SimulatedGpu, simulate
from torchvision import transforms
from torchvision.transforms import v2

from shardkit import (
    IMAGENET,
    Buckets,
    CenterCrop,
    DataError,
    RandomResizedCrop,
    Reader,
    ShardkitError,
    ShardkitWarning,
    UsageError,
    augment,
    pack,
)
from shardkit.imaging import native
from shardkit.imaging.cuda import runtime
from shardkit.reading.decode.cuda import direct, slots, upload

TRAIN = {"crop": RandomResizedCrop(16, flip=True), "shuffle": True, "seed": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), [20, 23])


def leaves(nest):
    if isinstance(nest, dict):
        nest = list(nest.values())
    return (
        [leaf for each in nest for leaf in leaves(each)] if type(nest) in (list, tuple) else [nest]
    )


def compare(cuda, data, batch_size=8, epochs=1, decoder="gpu", **options):
    """Returns the CUDA reader's stats. Batches are first looked at when all have been delivered."""
    options |= {"seed": 0, "threads": 2}
    with Reader(data, batch_size, device="cpu", **options) as reader:
        expected = [batch for _ in range(epochs) for batch in reader]
    with Reader(data, batch_size, device="cuda", decoder=decoder, **options) as reader:
        found = [batch for _ in range(epochs) for batch in reader]
        stats = reader.stats()
    cuda.synchronize()
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.indices, theirs.indices)
        assert torch.equal(ours.labels, theirs.labels)
        assert type(ours.images) is type(theirs.images)
        for mine, other in zip(leaves(ours.images), leaves(theirs.images), strict=True):
            torch.testing.assert_close(mine, other, atol=0, rtol=0)
            assert mine.numel() == 0 or len(mine) == 1 or mine.stride() == other.stride()
    return stats


@pytest.mark.parametrize(
    "options",
    [
        TRAIN,
        TRAIN | {"normalize": IMAGENET},
        TRAIN | {"normalize": IMAGENET, "dtype": "float16"},
        TRAIN | {"normalize": IMAGENET, "dtype": torch.bfloat16},
        {"crop": CenterCrop((20, 14), resize=22, interpolation="lanczos")},
        {"crop": CenterCrop(45)},
        {},
        TRAIN | {"buffer_bytes": 40_000},  # batches in several parts
        {"augment": recipes.deit(), "dtype": "bfloat16"},
        {"views": recipes.dino(transforms), "shuffle": True, "buffer_bytes": 40_000},
        {"views": [augment.RandAugment(), recipes.cifar(transforms, mode="reflect")]},
    ],
)
@pytest.mark.parametrize("decoder", ["gpu", "cpu"])
def test_batches_are_the_cpus(cuda, data, decoder, options):
    stats = compare(cuda, data, 8, 2, decoder, **options)
    assert stats["decoder"] == decoder
    assert stats["gpu_images" if decoder == "cpu" else "cpu_images"] == 0
    assert stats[f"{decoder}_images"] >= 2 * 43


@pytest.mark.parametrize(
    "options",
    [TRAIN, {}, {"transform": transforms.PILToTensor(), **TRAIN}, {"views": [[], recipes.deit()]}],
)
def test_a_rank_that_runs_out_gets_an_empty_batch(cuda, tmp_path, options):
    data = write_dataset(tmp_path, [3])
    sizes = []
    for rank in range(2):
        ranks = {"rank": rank, "world_size": 2}
        compare(cuda, data, 1, decoder="auto", **ranks, **options)
        sizes += [len(batch.indices) for batch in Reader(data, 1, **ranks)]
    assert sorted(sizes) == [0, 1, 1, 1]


@pytest.mark.parametrize("extension", ["png", "webp"])
def test_other_formats_are_decoded_on_the_cpu_in_rounds(cuda, tmp_path, monkeypatch, extension):
    monkeypatch.setattr(direct, "PINNED_BYTES", 1 << 15)
    data = write_dataset(tmp_path, [19], extension=extension)
    assert compare(cuda, data, crop=RandomResizedCrop(64))["gpu_images"] == 0
    assert compare(cuda, data, views=[CenterCrop(5), recipes.deit(), []])["gpu_images"] == 0


def test_large_pictures_cost_rounds_or_the_cpu_but_no_memory(cuda, tmp_path):
    data = write_dataset(tmp_path, [60], size=lambda i: (900, 700) if i == 41 else (80, 72))
    stats = compare(cuda, data, 30, gpu_bytes=1 << 20, crop=CenterCrop(16, resize=16))
    assert stats["cpu_images"] in (1, 2)  # once an epoch, and the reader works ahead
    assert stats["device_bytes"] < (1 << 20) + 4 * 30 * 16 * 16 * 3 + 1000


def test_a_recipe_takes_more_rounds_of_a_small_budget_but_no_more_memory(cuda, data):
    views = [recipes.contrastive(transforms, 64)] * 2
    stats = compare(cuda, data, 16, gpu_bytes=1 << 20, views=views)
    assert stats["cpu_images"] == 0
    assert stats["device_bytes"] < (1 << 20) + 4 * (16 * 2 * 64 * 64 * 3 * 4 + 256) + 1000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "decoder": "cpu"},
        {"views": [CenterCrop(5), augment.RandAugment()]},
    ],
)
def test_whole_pictures_beyond_the_budget_arrive_and_take_no_more(cuda, tmp_path, options):
    data = write_dataset(tmp_path, [12], size=lambda i: (400, 300 + i) if i % 5 > 2 else (30, 20))
    stats = compare(cuda, data, 6, gpu_bytes=1 << 20, buffer_bytes=200_000, **options)
    assert stats["device_bytes"] < (2 << 20) + 2000


@pytest.mark.parametrize("decoder", ["gpu", "cpu"])
def test_memory_is_taken_once_and_given_back(cuda, data, decoder):
    threads = set(threading.enumerate())
    reader = Reader(data, 8, device="cuda", decoder=decoder, **TRAIN)
    held = ["device_bytes", "pinned_bytes"]
    before = [reader.stats()[name] for name in held]
    assert before[1] == sum(cuda.pinned.values())
    for _ in range(3):
        next(iter(reader))
        list(reader)
    assert [reader.stats()[name] for name in held] == before
    assert min(before) > 0
    gc.disable()
    try:
        reader.close()
        assert [reader.stats()[name] for name in held] == [0, 0]
    finally:
        gc.enable()
    assert not cuda.pinned
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("decoder", ["gpu", "cpu"])
def test_only_a_small_batch_is_copied_on_the_device(cuda, data, monkeypatch, decoder):
    copy_out, copied = slots.DeviceSlot.copy_out, []
    monkeypatch.setattr(
        slots.DeviceSlot, "copy_out", lambda *a: copied.append(a[2]) or copy_out(*a)
    )
    with Reader(data, 8, device="cuda", decoder=decoder, **TRAIN) as reader:
        tensors = [tensor for batch in reader for tensor in batch]
    assert copied == [3 * 16 * 16 * 3]
    assert len({each.data_ptr() for each in tensors}) == 12
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
    assert not cuda.recorded


def test_memory_from_another_stream_is_tied_to_the_loops(cuda, data):
    with Reader(data, 8, device="cuda", drop_last=True, **TRAIN) as reader:
        reader.stats()
        with cuda.stream(own := cuda.Stream()):
            batches = list(reader)
    assert cuda.recorded == [(batch.images.data_ptr(), own) for batch in batches[:4]]


def test_views_are_as_free_as_separate_tensors(cuda, data):
    halves = [CenterCrop(8), v2.ToImage(), v2.ToDtype(torch.float16, scale=True)]
    floats = [CenterCrop(8), transforms.ToTensor()]
    for views in [floats, floats], [floats, halves]:
        with Reader(data, 8, device="cuda", decoder="cpu", views=views) as reader:
            with torch.inference_mode():
                next(iter(reader))
            for batch in reader:
                cuda.synchronize()  # a simulated copy counts as a change only when it runs
                first, second = batch.images
                loss = (first * torch.ones(1, requires_grad=True)).sum()
                second.add_(1)
                loss.backward()
                torch.save(batch.images, io.BytesIO())
        assert second.dtype == (torch.float32 if views[1] is floats else torch.float16)


def test_the_loop_can_go_on_after_running_out_of_memory(cuda, data, monkeypatch):
    def refuse(*arguments):
        raise torch.cuda.OutOfMemoryError

    with Reader(data, 8, device="cpu", **TRAIN) as reader:
        expected = list(reader)
    with Reader(data, 8, device="cuda", **TRAIN) as reader:
        found = [next(batches := iter(reader))]
        with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
            patch.setattr(SimulatedGpu, "allocate", refuse)
            next(batches)
        reader.load_state_dict(reader.state_dict())
        found += reader
    cuda.synchronize()
    assert all(torch.equal(a.images, b.images) for a, b in zip(found, expected, strict=True))


def test_streams_are_the_readers_own_and_are_used_again(cuda, data):
    for _ in range(2):
        with Reader(data, 8, device="cuda") as one, Reader(data, 8, device="cuda") as other:
            one.stats(), other.stats()
    assert cuda.side_streams == set(cuda.made_streams) and len(cuda.side_streams) == 8


def test_a_runtime_that_is_hidden_leaves_pytorchs_streams(cuda, data, monkeypatch):
    monkeypatch.setattr(runtime, "_function", lambda name: None)
    compare(cuda, data, **TRAIN)
    assert cuda.side_streams and not cuda.made_streams


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of PyTorch for CUDA")
def test_pytorchs_runtime_and_count_can_still_be_reached():
    assert runtime._function("StreamCreateWithPriority") and runtime._function("GetLastError")
    assert callable(torch.cuda._device_count_nvml)


@pytest.mark.parametrize("decoder", ["gpu", "cpu"])
def test_memory_that_cannot_be_pinned_still_serves(cuda, data, decoder):
    cuda.can_pin = False
    with pytest.warns(ShardkitWarning, match="will not pin"):
        stats = compare(cuda, data, decoder=decoder, **TRAIN)
    assert (stats["decoder"], stats["pinned_bytes"], cuda.last_error) == (decoder, 0, 0)


@pytest.mark.parametrize("decoder", ["auto", "gpu"])
def test_a_fault_in_the_self_check_leaves_nothing_to_fall_back_on(cuda, data, monkeypatch, decoder):
    monkeypatch.setattr(SimulatedGpu, "launch", lambda *arguments: setattr(cuda, "lost", True))
    with pytest.raises(ShardkitError, match=r'launch failure.*decoder="cpu".*cuda:0 unusable'):
        iter(Reader(data, 8, device="cuda", decoder=decoder))
    assert not cuda.pinned


def test_devices_that_nvml_cannot_count_are_counted_at_first_use(cuda, data, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(runtime, "has_driver", lambda: True)
    with pytest.raises(UsageError, match="the last is cuda:0"):
        Reader(data, 8, device="cuda:1")
    cuda._device_count_nvml, cuda.device_count = lambda: -1, lambda: cuda.touch() or 1
    reader = Reader(data, 8, device="cuda:1")
    next(iter(Reader(data, 8, device="cpu", rank=0, world_size=2)))
    assert not cuda.contexts
    with pytest.raises(UsageError, match="the last is cuda:0"):
        iter(reader)


def test_a_dropped_reader_gives_its_memory_back(cuda, data):
    reader = Reader(data, 8, device="cuda", **TRAIN)
    next(iter(reader))
    del reader
    assert not cuda.pinned


def test_damage_is_named(cuda, tmp_path):
    data = write_dataset(tmp_path, [6])
    shard = bytearray((data / "shard-000000.tar").read_bytes())
    shard[shard.rindex(b"\xff\xd9") - 20] ^= 1
    (data / "shard-000000.tar").write_bytes(shard)
    with (
        Reader(data, 3, device="cuda", decoder="gpu", crop=CenterCrop(8)) as reader,
        pytest.raises(DataError, match=r"sample 5 .*shard-000000.tar.*checksum"),
    ):
        list(reader)


@pytest.mark.parametrize("options", [{"decoder": "gpu"}, {"transform": transforms.PILToTensor()}])
def test_a_lost_device_is_an_error_in_the_loop(cuda, data, options):
    threads = set(threading.enumerate())
    with Reader(data, 4, device="cuda", **TRAIN, **options) as reader:
        next(batches := iter(reader))
        cuda.lost = True
        with pytest.raises(ShardkitError, match="on cuda:0: CUDA error: unspecified launch"):
            list(batches)
    assert not cuda.pinned
    assert set(threading.enumerate()) <= threads


def two_views(image):
    pixels = transforms.functional.pil_to_tensor(image)
    return pixels.bfloat16(), np.asarray(image)[::2], pixels.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"transform": transforms.RandomVerticalFlip(), "normalize": IMAGENET, **TRAIN},
        {"transform": two_views, **TRAIN},
    ],
)
def test_a_transforms_results_are_uploaded_as_they_are(cuda, data, monkeypatch, options):
    monkeypatch.setattr(upload, "PINNED_BYTES", 4096)
    assert compare(cuda, data, decoder="auto", **options)["decoder"] == "cpu"


def not_installed(monkeypatch):
    monkeypatch.setattr(SimulatedGpu, "launch", SimulatedGpu.__base__.launch)
    monkeypatch.delitem(sys.modules, "shardkit.imaging.cuda.driver", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    return "cuda.bindings"


def without_the_c_kernel(monkeypatch):
    monkeypatch.setattr(native, "kernel", None)
    return "without its C kernel"


def off_by_one_level(monkeypatch):
    launch = SimulatedGpu.launch

    def launch_and_spoil(self, *arguments):
        launch(self, *arguments)
        self.run(arguments[-1][100:101].bitwise_xor_, 1)

    monkeypatch.setattr(SimulatedGpu, "launch", launch_and_spoil)
    return "differ from the CPU's"


@pytest.mark.filterwarnings("ignore:shardkit's C kernel")
@pytest.mark.parametrize("fault", [not_installed, without_the_c_kernel, off_by_one_level])
def test_a_broken_gpu_decoder_is_a_warning_or_an_error(cuda, data, monkeypatch, fault):
    cause = fault(monkeypatch) + r".*shardkit\[cuda1[23]\]"
    with pytest.warns(ShardkitWarning, match=cause) as caught:
        assert compare(cuda, data, decoder="auto", **TRAIN)["decoder"] == "cpu"
    assert caught[-1].filename == __file__
    with pytest.raises(ShardkitError, match=cause):
        iter(Reader(data, 8, device="cuda", decoder="gpu", **TRAIN))
    assert not cuda.pinned


def test_the_self_check_runs_every_kernel(cuda, data, monkeypatch):
    launch, launched = SimulatedGpu.launch, set()
    monkeypatch.setattr(SimulatedGpu, "launch", lambda *a: (launched.add(a[1][0]), launch(*a)))
    with Reader(data, 8, device="cuda") as reader:
        assert (reader.decoder, reader.stats()["gpu_images"]) == ("gpu", 0)
    assert launched == set(range(len(native.kernel.GPU_KERNELS)))


@pytest.mark.parametrize(
    ("device", "local_rank", "chosen", "expected"),
    [
        ("cuda", None, [], 0),
        ("cuda", 2, [], 2),
        ("cuda", 6, [], 2),
        ("cuda", 2, [3], 3),
        ("cuda", 2, [0], 0),
        ("cuda", 2, [2, 0], 2),  # the model is on 2, and something strayed onto 0
        ("cuda:1", 2, [], 1),
    ],
)
def test_each_rank_touches_its_own_device_only(
    data, monkeypatch, device, local_rank, chosen, expected
):
    monkeypatch.setenv("LOCAL_RANK", "" if local_rank is None else str(local_rank))
    with simulate(count=4) as cuda, Reader(data, 8, device=device, **TRAIN) as reader:
        assert not cuda.contexts
        for index in chosen:
            cuda.set_device(index)
        list(reader)
        assert reader.stats()["device"] == f"cuda:{expected}"
    assert cuda.contexts == {expected, *chosen}


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of PyTorch for CUDA")
def test_pytorch_still_says_which_devices_have_a_context():
    assert callable(torch._C._cuda_hasPrimaryContext)


def test_wrong_arguments_fail_at_construction(cuda, data):
    with pytest.raises(UsageError, match="the last is cuda:0"):
        Reader(data, 8, device="cuda:1")
    with pytest.raises(UsageError, match="runs on the CPU"):
        Reader(data, 8, device="cuda", decoder="gpu", transform=two_views)
    with pytest.raises(UsageError, match="gpu_bytes"):
        Reader(data, 8, device="cuda", gpu_bytes=512)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_without_a_device_the_error_is_clear(data, monkeypatch):
    with pytest.raises(UsageError, match=r"needs a CUDA device.*nvidia-smi"):
        Reader(data, 8, device="cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as with too old a driver
    with pytest.raises(ShardkitError, match="Cannot set up batches on cuda:0"):
        iter(Reader(data, 8, device="cuda"))


def test_twins_arrive_on_the_device(cuda, tmp_path):
    paired = {"hr": "hr", "depth": "depth"}
    pack(map(pair, range(7)), tmp_path / "data", paired=paired, format="jpeg", workers=0)
    options = {"crop": Buckets([(16, 24)]), "paired": tuple(paired), "dtype": "bfloat16", "seed": 0}
    with Reader(tmp_path / "data", 3, device="cpu", **options) as reader:
        expected = list(reader)
    with Reader(tmp_path / "data", 3, device="cuda", **options) as reader:
        found = list(reader)
    cuda.synchronize()
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.paired, theirs.paired, atol=0, rtol=0)


def test_masks_and_boxes_arrive_in_fixed_memory(cuda, tmp_path):
    data = write_scenes(tmp_path / "data", format="jpeg")
    crop = Buckets([(32, 32), (24, 40)])
    options = {"crop": crop, "masks": True, "boxes": True, "seed": 0, "threads": 2}
    with Reader(data, 5, device="cpu", **options) as reader:
        expected = list(reader)
    with Reader(data, 5, device="cuda", **options) as reader:
        found, sizes = list(reader), []
        for _ in range(3):
            list(reader)
            sizes.append((reader.stats()["device_bytes"], reader.stats()["pinned_bytes"]))
    cuda.synchronize()
    assert sizes[-1] == sizes[-2] and sizes[-1][1] > 3 * slots.PINNED_BYTES
    for ours, theirs in zip(found, expected, strict=True):
        for name in ("images", "masks", "boxes", "box_labels"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=0, rtol=0)
