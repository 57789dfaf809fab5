"""Packing columns into bytes, and sharing them among workers."""

import numpy as np

from spark_hist_boost.trees.hist.layout import Packing, Share
from tests.trees.variants import wide_problem


def test_narrow_columns_share_bytes():
    sizes = [4, 256, 4, 200, 4, 4, 3]
    assert Packing.of(np.cumsum([0, *sizes])).sizes.tolist() == [192, 4, 200, 256]


def test_shares_cover_the_sparse_columns_evenly():
    layout = wide_problem().layout
    firsts, stops, sizes = zip(
        *(layout.sparse_share(Share(n, n + 1, 4)) for n in range(4)), strict=True
    )
    assert (firsts[0], *firsts[1:]) == (0, *stops[:-1])
    assert sum(sizes) == layout.sparse_cells
    assert np.ptp(sizes) <= 2 * layout.widest
