"""Random numbers as pure functions of a key and a counter, the same on every NumPy version."""

import functools
import hashlib

import numpy as np

_GOLDEN = np.array(0x9E3779B97F4A7C15, np.uint64)
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
_ARRAY_ROUNDS = [[np.array(each, np.uint64) for each in pair] for pair in _ROUNDS]
_MASK = 2**64 - 1
_LARGEST_TABLE = 1 << 16  # a Feistel network mixes few bits poorly
_FEISTEL_ROUNDS = 6


def key(*parts: int | str) -> int:
    """A 64-bit key. Hashing keeps (seed 1, epoch 0) apart from (seed 0, epoch 1)."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(x: int) -> int:
    """SplitMix64's output function: a one-to-one hash of 64 bits."""
    for shift, odd in _ROUNDS:
        x = (x ^ x >> shift) * odd & _MASK
    return x ^ x >> 31


def words(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """SplitMix64's output at each counter. Distinct counters give distinct words."""
    x = counters.astype(np.uint64) * _GOLDEN + np.asarray(key, np.uint64)
    for shift, odd in _ARRAY_ROUNDS:  # `scramble`, in place
        x ^= x >> shift
        x *= odd
    x ^= x >> np.uint64(31)
    return x


def uniform(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Floats in [0, 1)."""
    return (words(key, counters) >> np.uint64(11)) * 2.0**-53


def permutation(key: int, count: int) -> np.ndarray:
    return words(key, np.arange(count)).argsort()  # no ties, so any sort agrees


def permuted(key: int, places: np.ndarray, count: int) -> np.ndarray:
    """Some entries of a random permutation of `count` numbers, in constant memory."""
    if count <= _LARGEST_TABLE:
        return _table(key, count)[places]
    bits = (count - 1).bit_length()
    found, rows = places.astype(np.uint64), np.arange(len(places))
    while len(rows):  # what lands beyond `count` goes round again
        found[rows] = _feistel(key, found[rows], bits)
        rows = rows[found[rows] >= count]
    return found.astype(np.int64)


_table = functools.lru_cache(2)(permutation)


def _feistel(seed: int, numbers: np.ndarray, bits: int) -> np.ndarray:
    """A permutation of all numbers of so many bits."""
    low_bits = bits // 2
    high, low = numbers >> np.uint64(low_bits), numbers & np.uint64((1 << low_bits) - 1)
    for turn in range(0, _FEISTEL_ROUNDS, 2):
        high ^= words(key(seed, turn), low) >> np.uint64(64 - bits + low_bits)
        low ^= words(key(seed, turn + 1), high) >> np.uint64(64 - low_bits)
    return high << np.uint64(low_bits) | low


def short_words(key: int, counters: np.ndarray) -> np.ndarray:
    """32 bits for each counter below 2**32. Distinct counters give distinct words."""
    x = counters.astype(np.uint32)
    for half in divmod(key, 2**32):
        x += np.uint32(half)
        for shift, odd in (16, 0x85EBCA6B), (13, 0xC2B2AE35):  # MurmurHash3's constants
            x = (x ^ x >> np.uint32(shift)) * np.uint32(odd)
    return x ^ x >> np.uint32(16)
