"""The dense histogram kernels, against naive sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.arena import Arena
from spark_hist_boost.trees.hist import dense, partition
from spark_hist_boost.trees.hist.batch import BUILDS, Batch
from spark_hist_boost.trees.hist.layout import Packing, transposed


def builder(bins, starts, pairs, wanted_starts, *, in_words):
    """Return a function from a node's rows to its bins. It reuses one step and its scratch."""
    packing, batch = Packing.of(starts), Batch.empty(1, 3)
    batch.sizes[BUILDS] = 1
    order, records = np.zeros((1, len(bins)), np.uint32), partition.root_records(1, 0, 0)
    out = np.full((1, wanted_starts[-1], 3), 7)
    work = partition.NodeRows(order, records, pairs[None]), batch, wanted_starts[None], out
    slabs = packing.slabs_from(transposed(bins, Arena()), Arena())
    step = dense.building_step(slabs, packing, 0, work, in_words=in_words)

    def build(rows):
        order[0, : len(rows)], records[0, partition.STOP] = rows, len(rows)
        step()
        return out[0]

    return build


@pytest.mark.parametrize("in_words", [False, True])
@given(st.integers(0, 999), st.integers(1, 70), st.sampled_from([3, 20, 256, 700]), st.booleans())
def test_histograms_equal_naive_sums(in_words, seed, width, widest, all_columns):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, widest + 1, width)
    starts = np.append(0, np.cumsum(sizes))
    bins = rng.integers(0, sizes, (200, width)).astype(np.uint8 if widest <= 256 else np.uint16)
    pairs = rng.integers(-(2**50), 2**50, (200, 2)) >> rng.choice([0, 26, 28, 40, 40, 40], (200, 2))
    columns = np.flatnonzero(rng.random(width) < (1 if all_columns else 0.5))
    wanted = np.repeat(np.isin(range(width), columns), sizes)
    build = builder(bins, starts, pairs, np.append(0, np.cumsum(wanted))[starts], in_words=in_words)
    for share in (0.6, 0, 0.05):
        rows = np.flatnonzero(rng.random(200) < share).astype(np.uint32)
        expected = np.zeros((starts[-1], 3), np.int64)
        for row in rows:
            expected[starts[columns] + bins[row, columns]] += [*pairs[row], 1]
        np.testing.assert_array_equal(build(rows), expected[wanted])


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("size", [0, 1, 1024, 2048, 2**24 - 1, 2**24])
def test_no_word_overflows_when_all_rows_share_a_bin(signs, size):
    rows, starts, pair = 40_000, np.array([0, 200]), np.array(signs) * size
    bins, pairs = np.ones((rows, 1), np.uint8), np.tile(pair, (rows, 1))
    built = builder(bins, starts, pairs, starts, in_words=True)(np.arange(rows))
    assert built[1].tolist() == [*(pair * rows), rows]
    assert not built[0].any()


@given(st.integers(0, 999), st.integers(2, 9), st.integers(1, 40), st.sampled_from([3, 256, 700]))
def test_joined_roots_equal_naive_sums(seed, trees, width, widest):
    """Each tree has a column sample of its own, and a node that is no root ends the batch."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, widest + 1, width)
    bins = rng.integers(0, sizes, (100, width)).astype(np.uint8 if widest <= 256 else np.uint16)
    shape = trees, 100, 2
    pairs = rng.integers(-(2**30), 2**30, shape) >> rng.choice([0, *[8, 12, 20] * 9], shape)
    sampled = rng.random((trees, width)) < 0.8
    starts = np.pad(np.cumsum(sizes * sampled, axis=1), [(0, 0), (1, 0)])
    order = np.tile(rng.permutation(100).astype(np.uint32), (trees, 1))
    bagged = rng.choice([0, 60, 100])
    records = np.vstack([partition.root_records(trees, bagged, 100), [0, 5, 20, 0, 0, 0]])
    batch, out = Batch.empty(trees + 1, 3), np.full((trees + 1, starts.max(), 3), 7)
    batch.builds[:, 0], batch.builds[:, 1] = range(trees + 1), records[:, partition.TREE]
    batch.sizes[BUILDS] = trees + 1
    packing = Packing.of(np.append(0, np.cumsum(sizes)))
    slabs = packing.slabs_from(transposed(bins, Arena()), Arena())
    work = partition.NodeRows(order, records, pairs.astype(np.int32)), batch, starts, out
    step = dense.building_step(slabs, packing, 0, work, in_words=True, joins_roots=True)
    step()
    step()  # The first call must have left the scratch clean.
    for built, record in zip(out, records, strict=True):
        tree = record[partition.TREE]
        expected, columns = np.zeros((starts[tree, -1], 3), int), np.flatnonzero(sampled[tree])
        for row in partition.ranges_of(order, record)[0]:
            expected[starts[tree, columns] + bins[row, columns]] += [*pairs[tree, row], 1]
        np.testing.assert_array_equal(built[: len(expected)], expected)
