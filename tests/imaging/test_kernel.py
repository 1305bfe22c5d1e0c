"""The kernel against Pillow. These tests also run under AddressSanitizer, so they avoid torch."""

import io
import itertools
import re
import threading
import zlib

import numpy as np
import pytest
import turbojpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.pictures import encode, picture

from shardkit.format.png import bare_png
from shardkit.format.record import Codec
from shardkit.imaging import _kernel as kernel
from shardkit.imaging.augment.programs import Output, plain_programs
from shardkit.imaging.convert import decode_flawless
from shardkit.imaging.geometry import INTERPOLATIONS, VIEW, make_views
from shardkit.imaging.levels import IMAGENET, Levels
from shardkit.imaging.native import INSTRUCTION_SETS
from shardkit.imaging.resize import pillow_view, render, resize, resize_jpeg
from shardkit.imaging.tasks import TASK

BYTES = Levels()
SIMD = {name: level for level, name in enumerate(INSTRUCTION_SETS)}
SAMPLINGS = ["Y444", "Y422", "Y420", "Y440", "Y411", "Y441", "GRAY"]
sides = st.one_of(st.integers(1, 20), st.integers(1, 150))
seeds = st.integers(0, 2**16)


@pytest.fixture(scope="module", params=SIMD)
def queue(request):
    if kernel.set_simd(SIMD[request.param]) != SIMD[request.param]:
        pytest.skip(f"this processor has no {request.param}")
    queue = kernel.Queue()
    worker = threading.Thread(target=queue.work, daemon=True)
    worker.start()
    yield queue
    queue.close()
    worker.join()
    kernel.set_simd(max(SIMD.values()))


def task_for(data, width, height, view=None, codec=Codec.JPEG):
    task = np.zeros(1, [*((name, TASK[name]) for name in TASK.names), ("view", VIEW)])
    task["size"] = task["image_size"] = len(data)
    task["checksum"], task["codec"] = zlib.crc32(data), codec
    task["width"], task["height"] = width, height
    task["view"] = cut_view(0, 0, width, height) if view is None else view
    return task


def cut_view(left, top, width, height):
    return make_views(1, (left, width, width, 0, width), (top, height, height, 0, height))


def submit(queue, data, tasks, out, place=0, interpolation="bilinear", levels=BYTES):
    programs, places = plain_programs(tasks["view"], interpolation), np.full(len(tasks), place)
    output = Output(programs, out, places, levels).for_kernel()
    return queue.submit(data, tasks[list(TASK.names)].astype(TASK).tobytes(), (output,))


def run(queue, data, task, interpolation="bilinear", levels=BYTES):
    """The pixels, or the cause of the failure. Buffers are exact, so a sanitizer sees overruns."""
    view = task["view"][0]
    out = np.empty((view["y"]["size"], view["x"]["size"], 3), levels.storage)
    job = submit(queue, np.frombuffer(data, np.uint8).copy(), task, out, 0, interpolation, levels)
    assert job.wait(30)
    return job.failure()[1] if job.failure() else out


def whole(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def mean_error(ours, theirs):
    return np.abs(ours.astype(int) - np.asarray(theirs)).mean()


@st.composite
def jpegs(draw):
    width, height = draw(sides), draw(sides)
    layout = draw(
        st.sampled_from(
            [
                {},
                {"restartrows": 1},
                {"restartrows": 2},
                {"restartblocks": 1},
                {"restartblocks": 3},
                {"restartblocks": 4},
                {"progressive": True},
            ]
        )
    )
    data = turbojpeg.compress(
        picture(width, height, draw(seeds)),
        draw(st.sampled_from([5, 50, 90, 100])),
        getattr(turbojpeg.SAMP, draw(st.sampled_from(SAMPLINGS))),
        optimize=draw(st.booleans()),
        pixelformat=turbojpeg.PF.RGB,
        **layout,
    )
    return data, width, height


@st.composite
def cuts(draw, side):
    start = draw(st.integers(0, side - 1))
    return start, draw(st.integers(1, side - start))


@st.composite
def views(draw, width, height):
    """Any cut, scale, shift and flip; the kept part may hang over the edges."""
    axes = []
    for side in (width, height):
        scaled, size = draw(st.integers(1, 100)), draw(st.integers(1, 100))
        shift = draw(st.integers(1 - size, scaled - 1))
        plain = draw(st.booleans())
        axes.append((*draw(cuts(side)), *((size, 0, size) if plain else (scaled, shift, size))))
    return make_views(1, *axes, draw(st.booleans()))


@settings(max_examples=600)
@given(jpegs(), st.data())
@pytest.mark.lengthy
def test_a_region_has_the_very_pixels_of_a_whole_decode(queue, jpeg, data):
    encoded, width, height = jpeg
    (left, across), (top, down) = data.draw(cuts(width)), data.draw(cuts(height))
    ours = run(queue, encoded, task_for(encoded, width, height, cut_view(left, top, across, down)))
    np.testing.assert_array_equal(ours, np.asarray(whole(encoded))[top:, left:][:down, :across])


def by_own_decoder(data, width, height):
    """None where the reader would turn to libjpeg, which hides a fault behind the right pixels."""
    return resize_jpeg(data, (width, height), width, height, "nearest")


@settings(max_examples=300)
@given(jpegs())
def test_the_own_decoder_takes_every_sequential_file(queue, jpeg):
    ours = by_own_decoder(*jpeg)
    if b"\xff\xc2" in jpeg[0][: jpeg[0].index(b"\xff\xda")]:
        assert ours is None
    else:
        np.testing.assert_array_equal(ours, whole(jpeg[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"quality": 90, "subsampling": "4:2:0"},
        {"quality": 100, "subsampling": "4:4:4", "optimize": True},  # blocks without an end code
        {"quality": 30, "subsampling": "4:2:2", "optimize": True},
        {"quality": 90, "keep_rgb": True},  # one table for all, so a guess may never fall into step
        {"quality": 95, "restart_marker_blocks": 900},
        {"quality": 95, "restart_marker_blocks": 1},
        {"quality": 90, "restart_marker_rows": 1},
    ],
)
@pytest.mark.parametrize("channels", [slice(None), 0])
def test_long_scans_are_cut_and_joined_exactly(queue, options, channels):
    rng, pixels = np.random.default_rng(0), picture(901, 703).copy()
    pixels[:400] = 200  # a guess at the bits of an MCU is far off here, and in the noise
    pixels[500:600] = rng.integers(0, 256, (100, 901, 3))
    data = encode(pixels[..., channels], **options)
    expected = np.asarray(whole(data))
    np.testing.assert_array_equal(by_own_decoder(data, 901, 703), expected)
    for left, top, across, down in rng.integers(1, (450, 600, 450, 100), (4, 4)):
        ours = run(queue, data, task_for(data, 901, 703, cut_view(left, top, across, down)))
        np.testing.assert_array_equal(ours, expected[top:, left:][:down, :across])


@settings(max_examples=300)
@given(jpegs(), st.data())
def test_the_own_decoder_takes_a_damaged_file_only_as_libjpeg_does(queue, jpeg, data):
    mutated, size = bytearray(jpeg[0]), jpeg[1:]
    mutated[data.draw(st.integers(0, len(mutated) - 1))] ^= data.draw(st.integers(1, 255))
    ours = by_own_decoder(bytes(mutated), *size)
    if ours is not None:
        np.testing.assert_array_equal(ours, decode_flawless(bytes(mutated)))


def test_a_crop_that_ends_at_damage_has_libjpegs_pixels(queue):
    data, rng = encode(picture(256, 256)[..., 0], quality=98), np.random.default_rng(1)
    sound = np.asarray(whole(data))
    for at in rng.integers(1000, len(data) - 1000, 400):
        damaged = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        if 0xFF in (damaged[at], *data[at - 1 : at + 1]):
            continue
        expected = np.asarray(whole(damaged))
        first = (expected != sound).reshape(32, 8, 32, -1).any((1, 3)).argmax()
        down, across = (8 * each + 8 for each in divmod(first, 32))
        ours = run(queue, damaged, task_for(damaged, 256, 256, cut_view(0, 0, across, down)))
        np.testing.assert_array_equal(ours, expected[:down, :across])


def test_impossible_values_in_a_crop_need_nothing_from_beyond_it(queue):
    noise = np.random.default_rng(0).integers(0, 256, (8, 32), np.uint8)
    data = encode(noise, quality=100, restart_marker_blocks=1).replace(b"\1" * 64, b"\x40" * 64)
    cut, view = data[: data.index(b"\xff\xd1")], cut_view(0, 0, 8, 8)
    ours = run(queue, cut, task_for(cut, 32, 8, view))
    np.testing.assert_array_equal(ours, run(queue, data, task_for(data, 32, 8, view)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\xff\xd9", b""),
        (b"\xff\xd9", b"\0\xff\xd9"),
        (b"\xff\xd9", b"\xff\xda"),
        (b"\xff\xd1", b"\xff\xd2"),
        (b"\xff\xc0", b"junk\xff\xc0"),
    ],
)
def test_the_own_decoder_leaves_a_flawed_file_to_libjpeg(queue, old, new):
    data = encode(picture(64, 48), restart_marker_rows=1)
    assert by_own_decoder(data, 64, 48) is not None
    assert by_own_decoder(data.replace(old, new), 64, 48) is None


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_alignment_of_a_region_with_restart_markers(queue, sampling):
    options = {"restartrows": 1, "pixelformat": turbojpeg.PF.RGB}
    data = turbojpeg.compress(picture(83, 83), 90, getattr(turbojpeg.SAMP, sampling), **options)
    pixels = np.asarray(whole(data))
    for start, length in itertools.product(range(66), (1, 2, 16, 17)):
        ours = run(queue, data, task_for(data, 83, 83, cut_view(start, start, length, length)))
        np.testing.assert_array_equal(ours, pixels[start:, start:][:length, :length])


@pytest.mark.parametrize("interval", [1, 2, 3, 4, 20])
def test_only_the_segments_under_a_crop_are_decoded(queue, interval):
    """The others are emptied. libjpeg, which would take over, fails where the file is cut off."""
    pixels, rng = picture(13 * 16, 9 * 16), np.random.default_rng(interval)
    expected = np.asarray(whole(encode(pixels)))  # without markers
    data = encode(pixels, restart_marker_blocks=interval)
    start = data.index(b"\xff\xda") + 14
    segments = re.findall(rb"(?s)(.*?)(\xff[\xd0-\xd9])", data[start:])

    def decode(kept, last, view):
        scan = (body * (i in kept) + mark for i, (body, mark) in enumerate(segments[: last + 1]))
        file = data[:start] + b"".join(scan)
        return run(queue, file, task_for(file, 13 * 16, 9 * 16, view))

    for left, top, across, down in rng.integers((0, 0, 1, 2), (7, 4, 7, 5), (20, 4)):
        needed = set(np.arange(9 * 13).reshape(9, 13)[top:, left:][:down, :across].flat)
        needed = {mcu // interval for mcu in needed}
        x, y, width, height = 16 * left + 1, 16 * top + 1, 16 * across - 2, 16 * down - 2
        view, last = cut_view(x, y, width, height), max(needed)
        ours = decode(needed, last, view)
        np.testing.assert_array_equal(ours, expected[y:, x:][:height, :width])
        if (last + 1) * interval < (top + down) * 13:  # libjpeg wants the rest of that row
            assert isinstance(decode(needed - {min(needed)}, last, view), str)


@settings(max_examples=400)
@given(jpegs(), st.sampled_from(INTERPOLATIONS), st.data())
@pytest.mark.lengthy
def test_decoding_a_view_is_within_half_a_level_of_pillow(queue, jpeg, interpolation, data):
    encoded, width, height = jpeg
    view = data.draw(views(width, height))
    ours = run(queue, encoded, task_for(encoded, width, height, view), interpolation)
    assert mean_error(ours, pillow_view(whole(encoded), view.tobytes(), interpolation)) <= 0.5


@settings(max_examples=200)
@given(sides, sides, seeds, st.sampled_from(INTERPOLATIONS), st.data())
def test_simd_and_portable_code_give_the_same_bytes(width, height, seed, interpolation, data):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    view = data.draw(views(width, height))[0]
    levels = Levels.choose(*data.draw(st.sampled_from([(None, None), (IMAGENET, "float32")])))
    outs = np.empty((len(SIMD), view["y"]["size"], view["x"]["size"], 3), levels.storage)
    for simd, out in zip(SIMD.values(), outs, strict=True):
        kernel.set_simd(simd)
        render(noise, view.tobytes(), interpolation, levels, out)
        np.testing.assert_array_equal(out, outs[0])


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("size", [(341, 256), (3, 2), (2100, 1600)])
def test_the_packers_resize_matches_pillow(interpolation, size):
    pixels = picture(2000, 1500)
    theirs = Image.fromarray(pixels).resize(size, Image.Resampling[interpolation.upper()])
    assert mean_error(resize(pixels, *size, interpolation), theirs) <= 0.5


@given(sides, sides, seeds, st.booleans(), st.integers(0, 9), st.data())
def test_png_is_exact(queue, width, height, seed, grey, level, data):
    pixels = picture(width, height, seed)
    encoded = encode(pixels[..., 0] if grey else pixels, "PNG", compress_level=level)
    (left, across), (top, down) = data.draw(cuts(width)), data.draw(cuts(height))
    task = task_for(encoded, width, height, cut_view(left, top, across, down), Codec.PNG)
    expected = np.asarray(whole(encoded))[top:, left:][:down, :across]
    np.testing.assert_array_equal(run(queue, encoded, task), expected)


@settings(max_examples=80)
@given(st.integers(1, 104), st.integers(1, 104), st.booleans(), st.booleans(), st.data())
def test_a_bare_png_gives_what_a_compressed_one_does(queue, width, height, scaled, floats, data):
    """The first is copied where it is not scaled, and the second always goes by the resizer."""
    pixels, view = picture(width, height), data.draw(views(width, height))
    for axis in () if scaled else (view["x"], view["y"]):
        axis["scaled"] = axis["length"]
        axis["shift"] = np.minimum(axis["shift"], axis["length"] - 1)
    levels = Levels.choose(IMAGENET, "float32") if floats else BYTES
    ours, theirs = (
        run(queue, file, task_for(file, width, height, view, Codec.PNG), levels=levels)
        for file in (bare_png(pixels), encode(pixels, "PNG"))
    )
    assert isinstance(ours, np.ndarray)
    np.testing.assert_array_equal(ours, theirs)


def test_a_png_that_only_looks_bare_is_decoded_or_refused(queue):
    def read(data, width=5, height=4):
        return run(queue, data, task_for(data, width, height, codec=Codec.PNG))

    file = bare_png(picture(5, 4))
    rows = np.frombuffer(file[48:-20], np.uint8).copy()
    rows[-16] = 2  # the last row's filter
    filtered = file[:48] + rows.tobytes() + zlib.adler32(rows).to_bytes(4) + file[-16:]
    np.testing.assert_array_equal(read(filtered), whole(filtered))
    assert all(isinstance(read(file[:size]), str) for size in range(len(file) - 12))
    assert "size differs" in read(file, 21, 1)  # whose rows take as many bytes
    assert isinstance(read(file[:20] + (9).to_bytes(4) + file[24:], 5, 9), str)


def test_png_with_every_row_filter_and_many_chunks(queue):
    rows = np.random.default_rng(0).integers(0, 256, (300, 1 + 3 * 200), np.uint8)
    rows[:, 0] = np.arange(300) % 5
    stream = zlib.compress(rows.tobytes())
    chunks = [b"IDAT" + stream[at : at + 999] for at in range(0, len(stream), 999)] + [b"IEND"]
    data = encode(picture(200, 300), "PNG")[:33] + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    ours = run(queue, data, task_for(data, 200, 300, codec=Codec.PNG))
    np.testing.assert_array_equal(ours, whole(data))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 8, 37])
def test_floats_equal_the_levels_table(queue, dtype, width):
    data, levels = encode(picture(width, 9)), Levels.choose(IMAGENET, dtype)
    expected = np.empty((9, width, 3), levels.storage)
    levels.store(np.asarray(whole(data)), expected)
    np.testing.assert_array_equal(
        run(queue, data, task_for(data, width, 9), levels=levels), expected
    )


def test_the_checksum_is_zlibs_at_every_length(queue):
    noise = np.random.default_rng(0).bytes(900)
    for length in range(1, 900):
        task = task_for(noise[:length], 1, 1, codec=Codec.PNG)
        assert run(queue, noise[:length], task) == "it is not a PNG"
        task["checksum"] ^= 1 << length % 32
        assert run(queue, noise[:length], task) == "its checksum does not match"
        assert kernel.crc32(memoryview(noise)[:length]) == zlib.crc32(noise[:length])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_cut_or_misdescribed_image_is_an_error(queue, format):
    data, codec = encode(picture(64, 48), format), Codec[format]
    cut = data[: len(data) * 2 // 3]
    assert isinstance(run(queue, cut, task_for(cut, 64, 48, codec=codec)), str)
    assert "size differs" in run(queue, data, task_for(data, 65, 48, codec=codec))
    np.testing.assert_array_equal(
        run(queue, data, task_for(data, 64, 48, codec=codec)), whole(data)
    )


def test_irregular_jpegs_that_libjpeg_accepts_are_decoded(queue):
    data = encode(picture(64, 48), restart_marker_rows=1)
    padded = data.replace(b"\xff\xd1", b"\xff\xff\xd1")  # fill bytes before a marker
    assert padded != data
    for variant in (padded, data[:-2]):
        np.testing.assert_array_equal(run(queue, variant, task_for(variant, 64, 48)), whole(data))


@settings(max_examples=400)
@given(jpegs(), st.booleans(), st.data())
@pytest.mark.lengthy
def test_mutated_images_give_the_same_answer_twice_and_never_crash(queue, jpeg, as_png, data):
    encoded, width, height = jpeg
    mutated = bytearray(encode(picture(width, height), "PNG") if as_png else encoded)
    for _ in range(data.draw(st.integers(1, 4))):
        mutated[data.draw(st.integers(0, len(mutated) - 1))] = data.draw(st.integers(0, 255))
    view = data.draw(views(width, height))
    task = task_for(mutated, width, height, view, Codec.PNG if as_png else Codec.JPEG)
    first = run(queue, mutated, task)
    other = encode(picture(150, 150, 1))  # leaves other bytes in the worker's scratch memory
    run(queue, other, task_for(other, 150, 150))
    np.testing.assert_array_equal(run(queue, mutated, task), first)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("start", 1),
        ("start", 2**64 - 1),
        ("size", 2**32 - 1),
        ("image_offset", 2**32 - 1),
        ("codec", 0),
        ("width", 7),
        ("height", -1),
        ("view.x.start", -1),
        ("view.y.start", 2**31 - 1),
        ("view.x.length", 9),
        ("view.x.scaled", 0),
        ("view.y.shift", 8),
        ("view.y.shift", -(2**31)),
        ("view.y.size", 9),
        ("view.x.size", 0),
    ],
)
def test_a_task_that_does_not_fit_its_buffers_is_refused(queue, path, value):
    data = encode(picture(8, 8))
    column = task = task_for(data, 8, 8)
    for name in path.split("."):
        column = column[name]
    column[:] = value
    with pytest.raises(ValueError, match=r"not fit|past its buffer|unknown codec"):
        submit(queue, data, task, np.empty(192, np.uint8))


@pytest.mark.parametrize("place", [-1, 1, 2**63 - 1])
def test_a_place_outside_the_output_is_refused(queue, place):
    data = encode(picture(8, 8))
    with pytest.raises(ValueError, match="do not fit the output"):
        submit(queue, data, task_for(data, 8, 8), np.empty(192, np.uint8), place)


def test_a_job_can_be_dropped_or_closed_while_it_runs(queue):
    data = encode(picture(100, 100))
    tasks = task_for(data, 100, 100).repeat(500)
    for _ in range(50):
        submit(queue, bytearray(data), tasks, np.empty(30_000, np.uint8)).wait(1e-4)
    idle = kernel.Queue()
    job = submit(idle, data, tasks, np.empty(30_000, np.uint8))
    assert not job.wait(0.01)
    idle.close()
    assert job.wait(0)
    assert job.failure() == (0, "the reader was closed")
