import numpy as np

from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock
from spark_hist_boost.data.hashing import number_repeats, occurrences


def test_partitioning_keeps_equal_rows_together_and_numbering_tells_them_apart():
    hashes = np.random.default_rng(0).integers(0, 300, 3000).astype(np.uint64)
    lengths = (hashes % 4).astype(np.uint32)
    block = ArrayBlock({HASHES: hashes, LENGTHS: lengths}, {"cells": hashes.repeat(lengths)})
    parts = block.hash_partition(3, salt=0)
    assert sum(len(set(part.by_row[HASHES])) for part in parts) == len(set(hashes))
    for part in parts:
        assert part.row_count > 700
        assert (part.by_entry["cells"] == part.by_row[HASHES].repeat(part.by_row[LENGTHS])).all()
    keys = {key for part in parts for key in number_repeats(part.by_row[HASHES])}
    assert keys == set(number_repeats(hashes))
    assert len(keys) == 3000


def test_equal_rows_are_numbered_in_their_order():
    hashes = np.random.default_rng(0).integers(0, 300, 3000).astype(np.uint64)
    earlier = [np.count_nonzero(hashes[:row] == value) for row, value in enumerate(hashes)]
    assert occurrences(hashes).tolist() == earlier
