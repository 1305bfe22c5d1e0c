"""The GPU's kernels, built for the host, against the CPU decoder. The sanitizers run these too."""

import collections
import dataclasses
import io
import random
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.augmenting import EVERY_OPERATION, draw_programs
from support.jpeg_writer import write_jpeg
from support.pictures import encode, picture

from shardkit import IMAGENET, RandomCrop, RandomResizedCrop, augment
from shardkit.format.png import SIGNATURE, bare_png
from shardkit.format.record import Codec
from shardkit.imaging.augment.augmentation import Augmentation
from shardkit.imaging.augment.programs import Code, Output, plain_programs
from shardkit.imaging.convert import RESTART_MCUS
from shardkit.imaging.geometry import INTERPOLATIONS, make_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.native import kernel
from shardkit.imaging.tasks import TASK
from shardkit.packing.transcode import keep_jpeg
from shardkit.reading.decode.interface import BadSample, Encoded
from shardkit.reading.decode.pool import DecodePool

KINDS = ["4:2:0", "4:2:2", "4:4:4", "grey"]
RESTARTS = [
    {},
    {"restart_marker_rows": 1},
    {"restart_marker_rows": 3},
    {"restart_marker_blocks": 5},
]
BYTES = Levels()


def jpeg(pixels, kind="4:2:0", **options):
    if kind == "grey":
        return encode(pixels[..., 0], **options)
    return encode(pixels, subsampling=kind, **options)


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def whole(side):
    return 0, side, side, 0, side


def samples(*cases):
    """Each case is a file, its (width, height), and perhaps its view."""
    tasks, data, views = np.zeros(len(cases), TASK), b"", []
    for task, (file, size, *view) in zip(tasks, cases, strict=True):
        task["start"], task["checksum"] = len(data), zlib.crc32(file)
        task["codec"] = Codec.PNG if file.startswith(SIGNATURE) else Codec.JPEG
        task["size"] = task["image_size"] = len(file)
        task["width"], task["height"] = size
        views.append(make_views(1, *(view or map(whole, size))))
        data += file
    numbers = np.arange(len(cases))
    programs = plain_programs(np.concatenate(views), "bilinear")
    return Encoded(0, np.frombuffer(data, np.uint8), tasks, numbers, numbers, (programs,))


def outputs_for(part, interpolation, levels):
    """Each view's, end to end in one array."""
    outputs, end = [], 0
    for programs in map(np.copy, part.programs):
        if interpolation:
            programs["filter"] = INTERPOLATIONS.index(interpolation)
        output = Output.in_new_memory(programs, levels)
        outputs.append(dataclasses.replace(output, places=output.places + end))
        end += len(output.values)
    values = np.full(end * levels.storage.itemsize, 0x5A, np.uint8).view(levels.storage)
    return [dataclasses.replace(output, values=values) for output in outputs]


def by_sample(outputs):
    pictures = zip(*(output.pictures() for output in outputs), strict=True)
    return [b"".join(view.tobytes() for view in views) for views in pictures]


def on_device(outputs):
    return tuple((each.values.nbytes, *each.for_kernel()[1:]) for each in outputs)


Effort = collections.namedtuple("Effort", "threads items symbols slowest")


def on_gpu(part, interpolation=None, levels=BYTES, arena=1 << 22, seed=1, rounds=None):
    """Each sample's values, or None if it is left to the CPU. `rounds` collects their efforts."""
    outputs = outputs_for(part, interpolation, levels)
    memory, statuses = np.full(arena, 0xA5, np.uint8), []
    while (first := len(statuses)) < len(part):
        rest = part.tasks[first:].tobytes(), on_device([each[first:] for each in outputs])
        count, _, at, launches = kernel.stage(part.buffer, *rest, memory, arena)
        efforts = {}
        for number, launch in enumerate(launches):
            name, block = kernel.GPU_KERNELS[launch[0]]
            counted = kernel.emulate(launch, memory, outputs[0].values, seed and seed + number)
            efforts[name] = Effort(launch[1] * block, *counted)
        statuses += memory[at : at + 4 * count].view(np.uint32).tolist()
        if rounds is not None:
            rounds.append(efforts)
    found = zip(statuses, by_sample(outputs), strict=True)
    return [None if status else values for status, values in found]


def on_cpu(part, interpolation=None, levels=BYTES):
    pool, outputs = DecodePool(1), outputs_for(part, interpolation, levels)
    try:
        pool.decode_now(part, outputs)
        return by_sample(outputs)
    except BadSample:
        return None
    finally:
        pool.close()


@st.composite
def axes(draw, side):
    start = draw(st.integers(0, side - 1))
    length, size = draw(st.integers(1, side - start)), draw(st.integers(1, 40))
    scaled = draw(st.just(length) | st.integers(2, 90))
    return start, length, scaled, draw(st.integers(1 - size, scaled - 1)), size


@st.composite
def cases(draw):
    size = draw(st.integers(1, 110)), draw(st.integers(1, 110))
    pixels = draw(st.sampled_from([picture, noise]))(*size, draw(st.integers(0, 99)))
    options = {"quality": draw(st.integers(1, 100)), **draw(st.sampled_from(RESTARTS))}
    options["optimize"] = options["quality"] < 90 and draw(st.booleans())  # or Pillow lacks room
    kind = draw(st.sampled_from([*KINDS, "bare"]))
    file = bare_png(pixels) if kind == "bare" else jpeg(pixels, kind, **options)
    return file, size, draw(axes(size[0])), draw(axes(size[1])), draw(st.integers(0, 1))


@settings(max_examples=250)
@given(
    st.lists(cases(), min_size=1, max_size=4),
    st.sampled_from(INTERPOLATIONS),
    st.sampled_from(["uint8", "float32", "float16", "bfloat16"]),
    st.integers(0, 1000),
)
def test_every_view_is_the_cpus(cases, interpolation, dtype, seed):
    part, levels = samples(*cases), Levels.choose(None if dtype == "uint8" else IMAGENET, dtype)
    expected = on_cpu(part, interpolation, levels)
    assert on_gpu(part, interpolation, levels, seed=seed) == expected


def test_bare_pngs_take_as_many_rounds_as_they_need():
    part, rounds = samples(*[(bare_png(noise(32, 32, i)), (32, 32)) for i in range(20)]), []
    assert on_gpu(part, arena=1 << 16, rounds=rounds) == on_cpu(part)
    assert len(rounds) > 3 and set(rounds[0]) == {"unpack", "taps", "columns", "rows"}


def test_a_changed_bare_png_is_the_cpus_or_is_left_to_it():
    file = bare_png(noise(5, 4))
    cut = [file[:size] for size in range(8, len(file))]
    changed = [file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :] for at in range(len(file))]
    taken = 0
    for part in (samples((each, (5, 4))) for each in cut + changed):
        if (found := on_gpu(part, arena=1 << 16)) != [None]:
            assert found == on_cpu(part)
            taken += 1
    assert 60 <= taken < len(file)  # a change to a pixel leaves it bare


@st.composite
def samplings(draw):
    """Any that libjpeg takes: the fullest component need not be the first."""
    most = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)).filter(lambda m: m[0] * m[1] <= 8))
    parts = st.tuples(*[st.sampled_from([n for n in range(1, 5) if m % n == 0]) for m in most])
    others = st.tuples(parts, parts).filter(lambda two: sum(h * v for h, v in [most, *two]) <= 10)
    return draw(st.permutations([most, *draw(others)]))


@settings(max_examples=150)
@given(st.data(), samplings(), st.sampled_from([0, 0, 1, 3]), st.sampled_from([0, 0, 2]))
def test_every_sampling_is_the_cpus(data, sampling, interval, fill):
    size = data.draw(st.integers(1, 100)), data.draw(st.integers(1, 100))
    file = write_jpeg(*size, sampling, data.draw(st.integers(0, 99)), interval, fill)
    part = samples((file, size), (file, size, *(data.draw(axes(side)) for side in size)))
    assert on_gpu(part) == on_cpu(part)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("size", [(5, 1), (9, 30), (90, 70)])
def test_every_operation_in_every_view_is_the_cpus(size, dtype):
    noisy = [augment.RandomErasing(value="random")] * (dtype != "uint8")
    pads = [RandomCrop((12, 9), None, True, (7, 8, 9), mode) for mode in ("constant", "reflect")]
    crops = [RandomResizedCrop((3, 2)), None, RandomResizedCrop(50, interpolation="random"), *pads]
    views = [Augmentation.gather(EVERY_OPERATION + noisy, crop, dtype=dtype) for crop in crops]
    part = samples(*[(jpeg(picture(*size, seed), KINDS[seed % 4]), size) for seed in range(40)])
    programs = tuple(draw_programs(view, *size, len(part)) for view in views)
    part, levels = dataclasses.replace(part, programs=programs), views[0].levels
    assert {code for each in programs for code in each["operations"]["code"].flat} == set(Code)
    assert on_gpu(part, levels=levels, arena=1 << 20) == on_cpu(part, levels=levels)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("view", [(), ((301, 80, 50, 0, 50), (250, 70, 50, 0, 50))])
def test_a_file_without_restart_markers_is_shared_among_threads(kind, view):
    file, rounds = jpeg(picture(500, 375), kind, quality=93, optimize=True), []
    part = samples((file, (500, 375), *view))
    assert on_gpu(part, rounds=rounds) == on_cpu(part)
    assert rounds[0]["entropy"].items > len(file) // 300
    assert rounds[0]["entropy"].slowest < 900


def stripes(width, height):
    return np.tile(noise(16, 16), (height // 16, width // 16, 1))


# In each, most scouts guess wrong: blocks have no end, look alike, or repeat with the mistake.
HARD_TO_SPLIT = {
    "noise": lambda: jpeg(noise(160, 160), quality=100),
    "noise in 4:4:4": lambda: jpeg(noise(160, 160), "4:4:4", quality=100),
    "white": lambda: jpeg(np.full((1600, 1600, 3), 255, np.uint8)),
    "white, in short codes": lambda: jpeg(np.full((1600, 1600, 3), 255, np.uint8), optimize=True),
    "a pattern": lambda: jpeg(stripes(320, 320), quality=90),
    "stored as RGB": lambda: encode(picture(300, 300), keep_rgb=True),
    "one pair of codes": lambda: write_jpeg(300, 300, [(2, 2), (1, 1), (1, 1)]),
}


@pytest.mark.parametrize("name", HARD_TO_SPLIT)
def test_a_file_that_is_hard_to_split_is_not_left_to_the_cpu(name):
    file, rounds = HARD_TO_SPLIT[name](), []
    size = Image.open(io.BytesIO(file)).size
    part = samples((file, size, *[(side - 99, 99, 99, 0, 99) for side in size]))
    assert on_gpu(part, rounds=rounds) == on_cpu(part)
    assert rounds[0]["rescout"].items > 10


def test_only_what_the_crop_needs_is_decoded():
    file, rounds = jpeg(picture(512, 512), restart_marker_blocks=4), []
    on_gpu(samples((file, (512, 512), (0, 512, 512, 200, 40), (100, 40, 40, 0, 40))), rounds=rounds)
    assert rounds[0]["idct"].items == 4 * 3 * 6  # of 32 x 32 MCUs
    assert rounds[0]["entropy"].items == 3  # one segment of the eight in each row
    assert rounds[0]["colour"].items == 40 * 40 // 8


def test_a_small_arena_costs_rounds_and_what_cannot_fit_is_left():
    sizes = [(64, 64)] * 10 + [(300, 300)] + [(64, 64)] * 10
    part = samples(*[(jpeg(picture(*size, seed)), size) for seed, size in enumerate(sizes)])
    expected, rounds = on_cpu(part), []
    expected[10] = None
    assert on_gpu(part, arena=1 << 18, rounds=rounds) == expected
    assert 3 <= len(rounds) <= 5


def test_one_large_picture_among_many_small_takes_several_turns():
    sizes = [(9, 9)] * 300 + [(260, 260)]
    part = samples(*[(jpeg(picture(*size), optimize=True), size) for size in sizes])
    assert on_gpu(part, arena=1 << 24, rounds=(rounds := [])) == on_cpu(part)
    assert rounds[0]["rows"].threads < 260 * 260 / 4 / 4


def test_more_sets_of_codes_than_are_shared():
    files = [jpeg(picture(40, 40, seed), optimize=True) for seed in range(12)]
    part = samples(*[(file, (40, 40)) for file in files * 2])
    assert on_gpu(part) == on_cpu(part)


def cmyk():
    Image.fromarray(picture(40, 40)).convert("CMYK").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


PLAIN = jpeg(picture(40, 40), restart_marker_rows=1)
UNUSUAL = {
    "progressive": (jpeg(picture(40, 40), progressive=True), (40, 40)),
    "CMYK": (cmyk(), (40, 40)),
    "a sampling that libjpeg refuses": (write_jpeg(40, 40, [(3, 1), (2, 1), (1, 1)]), (40, 40)),
    "of another size": (PLAIN, (40, 39)),
    "cut short": (PLAIN[:-2], (40, 40)),
    "markers out of order": (PLAIN.replace(b"\xff\xd1", b"\xff\xd3"), (40, 40)),
    "shrunk too far": (jpeg(picture(900, 8)), (900, 8), (0, 900, 2, 0, 2), whole(8)),
    "no JPEG": (b"GIF89a", (40, 40)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_file_is_left_and_its_neighbours_are_not(name):
    plain = (PLAIN, (40, 40))
    (expected,) = on_cpu(samples(plain))
    assert on_gpu(samples(plain, UNUSUAL[name], plain)) == [expected, None, expected]


def test_a_wrong_checksum_is_left_before_any_kernel_runs():
    part = samples((PLAIN, (40, 40)))
    part.tasks["checksum"] ^= 1
    assert on_gpu(part, rounds=(rounds := [])) == [None]
    assert not rounds[0]


@pytest.mark.parametrize("factor", [12, 40, 255])
def test_coefficients_that_overflow_libjpegs_arithmetic_are_left(factor):
    """The stream is regular, so only the IDCT can tell."""
    file = bytearray(jpeg(noise(16, 16), "grey", quality=100))
    table = file.index(b"\xff\xdb") + 5
    file[table : table + 64] = bytes([factor]) * 64
    assert on_gpu(samples((bytes(file), (16, 16))), rounds=(rounds := [])) == [None]
    assert rounds[0]["idct"]


@pytest.mark.fuzz
@pytest.mark.parametrize("restarts", RESTARTS)
@pytest.mark.parametrize("kind", KINDS)
def test_damage_gives_the_cpus_picture_or_is_left_to_it(kind, restarts):
    sound, chance = jpeg(picture(120, 90), kind, quality=92, **restarts), random.Random(kind)
    (undamaged,), outcomes = on_cpu(samples((sound, (120, 90)))), set()
    for seed in range(80):
        file = bytearray(sound)
        at = chance.randrange(len(file) if seed % 4 else 650)
        file[at : at + chance.choice([1, 1, 1, 9])] = chance.randbytes(chance.choice([1, 1, 1, 0]))
        view = () if seed % 2 else ((40, 50, 20, 0, 20), (45, 30, 20, 0, 20))
        part = samples((bytes(file), (120, 90), *view), (sound, (120, 90)))
        found, neighbour = on_gpu(part, seed=seed)
        assert neighbour == undamaged
        assert found is None or [found] == on_cpu(part[:1])
        outcomes.add(found is None)
    assert outcomes == {True, False}


def test_the_shuffled_order_shows_a_race():
    """Two pictures that write to one place: in order the last wins, and shuffled they mix."""
    part = samples((PLAIN, (40, 40)), (jpeg(noise(40, 40)), (40, 40)))
    last = on_cpu(part)[1]
    for seed in (0, 1):
        arena, out = np.zeros(1 << 20, np.uint8), np.zeros(40 * 40 * 3, np.uint8)
        outputs = on_device([Output(part.programs[0], out, np.array([0, 0]), BYTES)])
        *_, launches = kernel.stage(part.buffer, part.tasks.tobytes(), outputs, arena, len(arena))
        for launch in launches:
            kernel.emulate(launch, arena, out, seed)
        assert (out.tobytes() == last) == (seed == 0)


def test_staging_checks_its_arguments():
    part, upload = samples((PLAIN, (40, 40))), np.zeros(1 << 16, np.uint8)
    (output,) = on_device(outputs_for(part, None, BYTES))
    sound = [part.buffer, part.tasks.tobytes(), (output,), upload, 1 << 20]
    assert kernel.stage(*sound)[0] == 1
    for place, value in enumerate([part.buffer[:-1], b"", (), upload[1:], 100]):
        with pytest.raises(ValueError):
            kernel.stage(*sound[:place], value, *sound[place + 1 :])
    unknown_filter = output[2][:-4] + bytes([5, 0, 0, 0])
    for place, value in enumerate([4799, bytes(16), unknown_filter, 1, bytes(5), 1]):
        with pytest.raises(ValueError):
            kernel.stage(*sound[:2], ((*output[:place], value, *output[place + 1 :]),), *sound[3:])


@pytest.mark.parametrize("kind", [*KINDS, [(4, 2), (1, 1), (1, 1)], [(1, 2), (1, 1), (1, 1)]])
def test_a_rewritten_original_is_taken_and_has_its_pixels(kind):
    size = 75, 58
    if kind in KINDS:
        original = jpeg(picture(*size), kind, progressive=True)
    else:
        original = write_jpeg(*size, kind)
    part = samples((keep_jpeg(original, RESTART_MCUS).data, size))
    expected = Image.open(io.BytesIO(original)).convert("RGB").tobytes()
    assert on_gpu(part) == on_cpu(part) == [expected]
