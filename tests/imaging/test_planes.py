"""Pictures of any bands and type: the kernel against NumPy, Pillow and torchvision."""

import itertools
import zlib
from unittest import mock

import numpy as np
import pytest

from shardkit.format.arrays import encode_array
from shardkit.format.manifest import Pixels
from shardkit.format.record import PIXEL_TYPES, Codec
from shardkit.imaging import native, planes
from shardkit.imaging.augment import operations
from shardkit.imaging.augment.programs import Code, Draft, Output, plain_programs, shape_of
from shardkit.imaging.augment.run import run_programs
from shardkit.imaging.geometry import INTERPOLATIONS, make_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.tasks import TASK

pytestmark = pytest.mark.skipif(native.kernel is None, reason="needs the C kernel")


def noise(shape, dtype, seed=0):
    low, high = (-9, 9) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def random_program(random, height, width):
    axes, box = [], []
    for side in (width, height):
        length = random.integers(1, side + 1)
        scaled, size = random.choice([length, random.integers(1, 40)]), random.integers(1, 40)
        shift = random.integers(1 - size, scaled)
        axes.append((random.integers(side - length + 1), length, scaled, shift, size))
        box.append(np.clip([-shift, scaled - shift], 0, size))
    draft = Draft(make_views(1, *axes, flip := random.integers(2)), None)
    samples, ((left, right), (top, bottom)) = draft.everything(), box
    left, right = (axes[0][4] - right, axes[0][4] - left) if flip else (left, right)
    if random.random() < 0.4:
        edges = {"left": left, "top": top, "right": right, "bottom": bottom}
        samples.add(Code.PAD, **edges, edge=random.integers(4), fill=7)
    for _ in range(random.choice([0, 0, 1, 2])):
        matrix = operations.affine_matrix(samples, random.uniform(-40, 40), shift=(1, -2))
        operations.warp(samples, matrix, random.choice([1, 2, 4]), 99)
    return draft.finish(random.integers(len(INTERPOLATIONS)))[0]


def moved(pixels, program, dtype="float32", zoom=1, **more):
    height, width = shape_of(program)
    out = np.empty((zoom * height, zoom * width, *pixels.shape[2:]), dtype)
    planes.move(pixels, program, out, zoom=zoom, **more)
    return out


def whole(pixels, height, width, interpolation):
    old = pixels.shape
    view = make_views(1, (0, old[1], width, 0, width), (0, old[0], height, 0, height))
    return plain_programs(view, interpolation)[0]


@pytest.mark.parametrize("dtype", PIXEL_TYPES)
def test_every_instruction_set_gives_the_same_bytes_and_numpy_the_same_values(dtype):
    random = np.random.default_rng(PIXEL_TYPES.index(dtype))
    best = native.kernel.set_simd(2)
    for bands, target in itertools.product((1, 2, 3, 8, 13, 64), (dtype, "float32", "float16") * 3):
        pixels = noise((*random.integers(1, 40, 2), bands), dtype)
        if dtype == "float32":
            pixels.flat[random.integers(pixels.size, size=3)] = np.nan, np.inf, -np.inf
        program = random_program(random, *pixels.shape[:2])
        spread = random.uniform(2, 3, bands)
        levels = Levels.of(Pixels(dtype, bands))
        if target != dtype:
            levels = levels.converted((spread, spread), target)
        more = {"levels": levels, "fill": [None, 5, range(bands)][random.integers(3)]}
        results = []
        try:
            for level in range(best + 1):
                native.kernel.set_simd(level)
                results.append(moved(pixels, program, target, **more))
        finally:
            native.kernel.set_simd(best)
        assert len({each.tobytes() for each in results}) == 1
        with mock.patch.object(native, "kernel", None):
            expected = moved(pixels, program, target, **more)
        near = 1e-4 if dtype == "float32" else 0.05 if "float" in target else 1
        np.testing.assert_allclose(results[0], expected, 2e-3 * (target == "float16"), near)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(17, 11), (70, 45)])
def test_resizing_is_torchvisions(interpolation, size):
    torch = pytest.importorskip("torch")
    from torchvision.transforms import v2

    pixels = noise((41, 29, 13), "uint16")
    mode = v2.InterpolationMode(interpolation.replace("nearest", "nearest-exact"))
    expected = v2.Resize(size, mode)(torch.from_numpy(pixels.astype("f4")).permute(2, 0, 1))
    found = moved(pixels, whole(pixels, *size, interpolation))
    np.testing.assert_allclose(found, expected.permute(1, 2, 0), atol=0.5)


def test_three_bands_of_bytes_are_within_rounding_of_the_rgb_path():
    random, pixels = np.random.default_rng(1), noise((30, 30, 3), "uint8") // 4 + 96
    for _ in range(60):
        program = random_program(random, 30, 30)
        output = Output.in_new_memory(np.asarray(program).reshape(1), Levels())
        run_programs(pixels, [output])
        warps = np.count_nonzero(program["operations"]["code"] == Code.WARP)
        near = 1 + 20 * (warps > 1) + 2 * warps  # there, each pass clips what overshoots at a fill
        np.testing.assert_allclose(moved(pixels, program, "uint8"), output.pictures()[0], atol=near)


@pytest.mark.parametrize("bands", [1, 5])
def test_nan_reaches_only_the_pixels_whose_filter_covers_it(bands):
    pixels = np.ones((16, 16, bands), np.float32)
    pixels[5, 9, 0] = np.nan
    found = np.argwhere(np.isnan(moved(pixels, whole(pixels, 8, 8, "bilinear"))))
    assert found.tolist() == [[y, x, 0] for y in (2, 3) for x in (4, 5)]
    draft = Draft(make_views(1, (0, 16, 16, 0, 16), (0, 16, 16, 0, 16)), None)
    operations.warp(draft.everything(), (1, 0, 2, 0, 1, 0), taps=4)
    for dtype in ("float32", "float16"):
        shifted = moved(pixels, draft.finish(0)[0], dtype)
        assert np.argwhere(np.isnan(shifted)).tolist() == [[5, 7, 0]]


def test_a_larger_twin_shows_the_same_part_and_a_mask_keeps_any_fill():
    draft = Draft(make_views(1, (2, 9, 9, -2, 10), (1, 8, 8, 0, 10), 1), None)
    operations.warp(samples := draft.everything(), operations.affine_matrix(samples, 90))
    mask, program = noise((12, 12), "uint16"), draft.finish(2)[0]
    more = {"interpolation": "nearest", "fill": 2**31 - 1}
    small = moved(mask, program, "int64", **more)
    large = moved(mask.repeat(3, 0).repeat(3, 1), program, "int64", 3, **more)
    assert (large == small.repeat(3, 0).repeat(3, 1)).all()
    assert np.count_nonzero(small == 2**31 - 1) == 100 - 64


def test_sizes_are_checked_against_their_buffers():
    pixels = noise((6, 5, 4), "uint16")
    programs = np.asarray(whole(pixels, 3, 3, "box")).reshape(1)
    sound = Output.in_new_memory(programs, Levels.of(Pixels("uint16", 4))).for_kernel()
    native.kernel.run_programs(pixels, 5, 6, (sound,))
    wrong = {0: [sound[0][:-1]], 4: [b"", sound[4] * 2], 5: [1, 8, -1], 6: [0, 3, 65], 7: [1, 2, 9]}
    for place, values in wrong.items():
        for value in values:
            with pytest.raises(ValueError):
                output = (*sound[:place], value, *sound[place + 1 :])
                native.kernel.run_programs(pixels, 5, 6, (output,))
    rgb = Output.in_new_memory(programs, Levels()).for_kernel()
    for source, outputs in (pixels[:-1], (sound,)), (pixels, (sound, rgb)), (pixels, (rgb, sound)):
        with pytest.raises(ValueError):
            native.kernel.run_programs(source, 5, 6, outputs)

    def failure(data, output=sound, codec=Codec.NPY):
        task = np.array([(1, len(data), zlib.crc32(data), 0, len(data), 5, 6, codec)], TASK)
        job = (queue := native.kernel.Queue()).submit(b"." + data, task.tobytes(), (output,))
        queue.work(False)
        return job.failure()

    data = encode_array(pixels)
    assert failure(data) is None  # at an odd address
    others = encode_array(pixels.view("i2")), encode_array(pixels.reshape(5, 6, 4))
    assert all(map(failure, [b"", data[:-1], data + b"\0", *others]))
    assert failure(data, rgb) and failure(data, codec=Codec.PNG)


@pytest.mark.parametrize("width", [5, 32, 45, 1100])
def test_one_channel_is_pillows_grey(width):
    pixels = noise((3, width, 3), "uint8")
    programs = np.asarray(whole(pixels, 3, width, "box")).reshape(1)
    for dtype in ("uint8", "float32", "bfloat16"):
        levels = Levels.of(None, 1).converted(None, dtype)
        found, expected = (Output.in_new_memory(programs, levels) for _ in range(2))
        run_programs(pixels, [found])
        with mock.patch.object(native, "kernel", None):
            run_programs(pixels, [expected])
        assert found.values.tobytes() == expected.values.tobytes()
