import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.trees.dense_builder import DenseBuilder
from spark_hist_boost.trees.packing import Packing, columns_from


@given(st.integers(0, 999), st.integers(1, 70), st.sampled_from([3, 20, 256, 700]), st.booleans())
def test_histograms_equal_naive_sums(seed, width, widest, all_columns):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, widest + 1, width)
    starts = np.append(0, np.cumsum(sizes))
    bins = rng.integers(0, sizes, (200, width)).astype(np.uint8 if widest <= 256 else np.uint16)
    pairs = rng.integers(-(2**50), 2**50, (200, 2))
    columns = np.flatnonzero(rng.random(width) < (1 if all_columns else 0.5))
    packing = Packing.of(starts)
    builder = DenseBuilder(packing.rows_from(columns_from(bins)), packing)
    wanted = np.repeat(np.isin(range(width), columns), sizes)
    for share in (0.6, 0, 0.05):
        rows = np.flatnonzero(rng.random(200) < share).astype(np.uint32)
        expected = np.zeros((starts[-1], 3), np.int64)
        built = builder.build(rows, pairs, columns, np.append(0, np.cumsum(wanted))[starts])
        for row in rows:
            expected[starts[columns] + bins[row, columns]] += [*pairs[row], 1]
        np.testing.assert_array_equal(built, expected[wanted])


def test_narrow_columns_share_bytes():
    sizes = [4, 256, 4, 200, 4, 4, 3]
    assert Packing.of(np.cumsum([0, *sizes])).sizes.tolist() == [192, 4, 200, 256]
