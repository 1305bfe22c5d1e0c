"""A picture as a tiled TIFF, without loss, so that a crop costs only the tiles that it touches.

It is baseline TIFF with Deflate, which Pillow, OpenCV and tifffile open. Pillow writes no tiles and
reads no part of a picture, hence this code, which reads only what it writes.
"""

import itertools
import struct
import zlib

import numpy as np

from shardkit.format.record import MAX_BANDS, MAX_PIXELS, PIXEL_TYPES

_SIGNATURE = b"II*\0\x08\0\0\0"
_ENTRY = struct.Struct("<HHI4s")  # tag, type, count, and the values or their place
_NUMBERS = {3: "<u2", 4: "<u4"}  # by type
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BANDS = 256, 257, 258, 259, 262, 277
_PREDICTOR, _TILE_WIDTH, _TILE_HEIGHT, _OFFSETS, _SIZES = 317, 322, 323, 324, 325
_EXTRA_BANDS, _KIND = 338, 339
_TAGS = {_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BANDS, _PREDICTOR, _KIND}
_TAGS |= {_TILE_WIDTH, _TILE_HEIGHT, _OFFSETS, _SIZES}
_KINDS = {"u": 1, "i": 2, "f": 3}
_DTYPES = {(_KINDS[each.kind], 8 * each.itemsize): each for each in map(np.dtype, PIXEL_TYPES)}
_DEFLATE, _ALPHA = 8, 2
_SIDE = 64


def encode_tiles(pixels: np.ndarray) -> bytes:
    """`pixels` is H,W,C of one of `PIXEL_TYPES`."""
    (height, width, bands), dtype = pixels.shape, pixels.dtype
    has_differences = dtype.kind != "f"  # floats have a predictor that fewer libraries know
    tiles = []
    for top, left in itertools.product(range(0, height, _SIDE), range(0, width, _SIDE)):
        tile = np.zeros((_SIDE, _SIDE, bands), dtype)
        part = pixels[top : top + _SIDE, left : left + _SIDE]
        tile[: len(part), : part.shape[1]] = part
        if has_differences:
            tile[:, 1:] = np.diff(tile, axis=1)
        # In a photo's differences, a search for matches takes five times as long and finds few.
        packer = zlib.compressobj(strategy=zlib.Z_RLE if dtype == "u1" else zlib.Z_DEFAULT_STRATEGY)
        tiles.append(packer.compress(tile.data) + packer.flush())
    colours = 3 if bands in (3, 4) and dtype.kind == "u" else 1
    extra = _ALPHA if (bands, dtype) in ((2, "u1"), (4, "u1")) else 0  # or Pillow would drop it
    shorts = {
        _BITS: [8 * dtype.itemsize] * bands,
        _COMPRESSION: [_DEFLATE],
        _PHOTOMETRIC: [2 if colours == 3 else 1],
        _BANDS: [bands],
        _PREDICTOR: [1 + has_differences],
        _TILE_WIDTH: [_SIDE],
        _TILE_HEIGHT: [_SIDE],
        _EXTRA_BANDS: [extra] * (bands - colours),
        _KIND: [_KINDS[dtype.kind]] * bands,
    }
    sizes = list(map(len, tiles))
    longs = {_WIDTH: [width], _HEIGHT: [height], _SIZES: sizes, _OFFSETS: sizes}
    longs[_OFFSETS] = list(itertools.accumulate(sizes[:-1], initial=len(_header(shorts, longs))))
    return b"".join([_header(shorts, longs), *tiles])


def _header(shorts: dict[int, list[int]], longs: dict[int, list[int]]) -> bytes:
    tags = sorted(tag for tag, values in (shorts | longs).items() if values)
    entries, rest = b"", b""
    for tag in tags:
        kind, values = (3, shorts[tag]) if tag in shorts else (4, longs[tag])
        data = np.array(values, _NUMBERS[kind]).tobytes()
        if len(data) > 4:
            place = len(_SIGNATURE) + 2 + len(tags) * _ENTRY.size + 4 + len(rest)
            data, rest = place.to_bytes(4, "little"), rest + data
        entries += _ENTRY.pack(tag, kind, len(values), data)
    return _SIGNATURE + len(tags).to_bytes(2, "little") + entries + bytes(4) + rest


def is_tiled(data: bytes | memoryview) -> bool:
    return data[: len(_SIGNATURE)] == _SIGNATURE


class Tiles:
    """A file of `encode_tiles`. Anything else raises ValueError, here or in `read`."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data = memoryview(data)
        try:
            count = int.from_bytes(data[8:10], "little")
            tags = {}
            for tag, kind, length, value in _ENTRY.iter_unpack(data[10:][: count * _ENTRY.size]):
                is_apart = length << (kind - 2) > 4
                place = data[int.from_bytes(value, "little") :] if is_apart else value
                tags[tag] = np.frombuffer(place, _NUMBERS[kind], length)
            first = {tag: values.item(0) for tag, values in tags.items()}
            self.shape = height, width, bands = first[_HEIGHT], first[_WIDTH], first[_BANDS]
            self.dtype = _DTYPES[first[_KIND], first[_BITS]]
            self._offsets, self._sizes = tags[_OFFSETS], tags[_SIZES]
            form = [first[tag] for tag in (_COMPRESSION, _PREDICTOR, _TILE_WIDTH, _TILE_HEIGHT)]
        except (struct.error, LookupError, ValueError):
            raise ValueError("it is not a TIFF of shardkit's") from None
        self._across = -(-width // _SIDE)
        if not (
            is_tiled(data)
            and tags.keys() - {_EXTRA_BANDS} == _TAGS
            and first[_PHOTOMETRIC] in (1, 2)
            and form == [_DEFLATE, 1 + (self.dtype.kind != "f"), _SIDE, _SIDE]
            and 0 < width * height <= MAX_PIXELS
            and 0 < bands <= MAX_BANDS
            and len(self._offsets) == len(self._sizes) == self._across * -(-height // _SIDE)
        ):
            raise ValueError("it is not a TIFF of shardkit's")

    def read(self, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        """H,W,C: those rows and columns, or all."""
        height, width, bands = self.shape
        rows, columns = rows or range(height), columns or range(width)
        down, across = (range(a.start // _SIDE, -(-a.stop // _SIDE)) for a in (rows, columns))
        size = _SIDE * _SIDE * bands * self.dtype.itemsize
        plain = [self._inflate(y * self._across + x, size) for y in down for x in across]
        tiles = np.frombuffer(b"".join(plain), self.dtype)
        tiles = tiles.reshape(len(down), len(across), _SIDE, _SIDE, bands)
        pixels = np.empty((len(down), _SIDE, len(across), _SIDE, bands), self.dtype)
        if self.dtype.kind == "f":
            pixels[...] = tiles.swapaxes(1, 2)
        else:
            np.cumsum(tiles.swapaxes(1, 2), axis=3, dtype=self.dtype, out=pixels)
        pixels = pixels.reshape(len(down) * _SIDE, -1, bands)
        return pixels[rows.start % _SIDE :, columns.start % _SIDE :][: len(rows), : len(columns)]

    def _inflate(self, tile: int, size: int) -> bytes:
        inflater, start = zlib.decompressobj(), self._offsets.item(tile)
        try:
            plain = inflater.decompress(self._data[start : start + self._sizes.item(tile)], size)
        except zlib.error as error:
            raise ValueError(f"it is damaged: {error}") from None
        if len(plain) != size or not inflater.eof:
            raise ValueError("it is cut short or too long")
        return plain
