"""Hashes of rows' content. They replace row ids and random numbers, which depend on row order."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.compiled import float_bits, helper, kernel

_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NAN = np.uint64(0x7FF8000000000000)


def mix(words: Any) -> Any:
    """Scramble a uint64, or an array of them, one to one. This is the SplitMix64 finaliser."""
    words = (words ^ (words >> np.uint64(30))) * _FIRST
    words = (words ^ (words >> np.uint64(27))) * _SECOND
    return words ^ (words >> np.uint64(31))


mix_word = helper(mix)


def key_of(*parts: object) -> np.uint64:
    """Return a hash of some Python values that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


@kernel
def hash_rows(values: np.ndarray, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Hash each CSR row's entries. Zeros do not count, so dense and sparse rows hash alike.

    If `slots` is empty, an entry's slot is its index in the row.
    """
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        total = np.uint64(0)
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            value = values[entry]
            slot = np.uint64(slots[entry]) if len(slots) else entry - np.uint64(offsets[row])
            bits = np.uint64(float_bits(value)) if value == value else _NAN
            total += mix_word(bits + slot * _GOLDEN) if value != 0.0 else np.uint64(0)
        hashes[row] = total
    return hashes


def hash_strings(column: pa.Array) -> np.ndarray:
    # Arrow finds the distinct values, since pandas would confuse strings that differ after a NUL.
    encoded = column.dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    hashes = np.append(pd.util.hash_array(distinct, categorize=False), _NAN)
    return hashes[encoded.indices.fill_null(-1).to_numpy()]


def row_checksum_of(hashes: np.ndarray) -> np.ndarray:
    """Return the rows' count and the sum of their hashes, which show a lost or doubled row."""
    return np.array([len(hashes), hashes.sum()], np.uint64)


def occurrences(hashes: np.ndarray) -> np.ndarray:
    """Count off the rows that have equal hashes, from 0 and in their order.

    The order matters in a query, where equal rows have different positions and so gradients.
    """
    order = np.argsort(hashes, kind="stable")
    ranked, numbers = hashes[order], np.empty_like(hashes)
    numbers[order] = np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
    return numbers


def number_repeats(hashes: np.ndarray) -> np.ndarray:
    """Give equal rows different keys, by their `occurrences`."""
    keys = occurrences(hashes)
    keys *= _GOLDEN
    keys += hashes
    return keys
