from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.data.extents import SINGLE_SLOTS, Extents, span_bounds
from spark_hist_boost.data.features import Features, SlotNames
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix


def sparse(x):
    return SparseMatrix(*DenseMatrix(x).entries(), x.shape[1])


@given(st.integers(0, 10**6))
def test_extents_are_those_of_numpy_however_the_rows_are_stored_and_divided(seed):
    rng = np.random.default_rng(seed)
    rows, width = rng.integers(1, 30), rng.integers(1, 12)
    pool = [0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, -2.0, 3.0, 7.0]
    x = np.column_stack([rng.choice(rng.choice(pool, 3), rows) for _ in range(width)])
    bounds = np.unique([0, width, *rng.integers(0, width, 5)])
    spans = np.split(x, bounds[1:-1], axis=1)
    limits = np.sort(rng.choice([-3.0, -1.0, 0.0, 1.5, 4.0], (len(spans), 2)))
    limits[np.diff(bounds) > 1] = -1.0, 4.0
    values = [np.append(s[~np.isnan(s)], [0.0] * (s.shape[1] > 1)) for s in spans]
    outside = [((s < low) | (s > high)) for s, (low, high) in zip(spans, limits, strict=True)]

    parts = np.split(rng.permutation(x), np.sort(rng.integers(0, rows, 2)))
    for stored in DenseMatrix, sparse:
        found = reduce(add, (Extents.of(Features(stored(p)), bounds, limits) for p in parts))
        assert found.rows == rows
        assert found.least.tolist() == [v.min(initial=np.inf) for v in values]
        assert found.most.tolist() == [v.max(initial=-np.inf) for v in values]
        assert not np.signbit(found.least[found.least == 0]).any()
        assert found.missing.tolist() == [np.isnan(s).any(axis=1).sum() for s in spans]
        assert found.outside.tolist() == [cells.any(axis=1).sum() for cells in outside]


def test_null_text_is_missing():
    features = Features(DenseMatrix(np.zeros((3, 2))), {1: pa.array(["a", None, None])})
    assert Extents.of(features, np.arange(3)).missing.tolist() == [0, 2]


def test_only_the_rest_of_a_long_vector_shares_a_span():
    billion, first = 10**9, list(range(SINGLE_SLOTS + 1))
    assert span_bounds(3, SlotNames(), []).tolist() == [0, 1, 2, 3]
    assert span_bounds(billion, SlotNames(), [5000]).tolist() == [*first, 5000, 5001, billion]
    around = SlotNames(["v", "a", "b"], [billion, 0, 0])
    assert span_bounds(billion + 2, around, []).tolist() == [*first, *range(billion, billion + 3)]
    assert len(span_bounds(3000, SlotNames(["a"] * 3000), [])) == 3001
