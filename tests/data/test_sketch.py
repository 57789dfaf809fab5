from functools import partial, reduce

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.data.sketch import (
    find_quantiles,
    merge_sketches,
    sketch_values,
    sketch_within,
)

values = st.lists(st.one_of(st.floats(), st.floats(1, 1.001), st.integers(-3, 3)), max_size=60)
finite = st.one_of(
    st.floats(-1e300, 1e300, allow_subnormal=False), st.floats(1, 1.001), st.integers(-2, 2)
)
weighted_parts = st.lists(
    st.lists(st.tuples(finite, st.integers(1, 4)), max_size=30), min_size=1, max_size=3
)


def sketch(items, capacity):
    ordered = np.sort(np.array(items, float))
    return sketch_values(np.array([7]), np.array([0]), np.array([len(items)]), ordered, capacity)


def naive_buckets(items, capacity):
    items = np.sort(np.array([item for item in items if item != 0], float))
    present = items[~np.isnan(items)]
    missing = [(np.nan, np.nan, len(items) - len(present))] * (len(items) > len(present))
    for dropped in range(64):
        prefixes = present.view(np.uint64) >> np.uint64(dropped)
        if len(set(prefixes)) + len(missing) <= capacity:
            break
    groups = [present[prefixes == prefix] for prefix in dict.fromkeys(prefixes)]
    return [(group.min(), group.max(), len(group)) for group in groups] + missing


@given(st.lists(values, min_size=1, max_size=5), st.integers(3, 20))
def test_merged_sketches_equal_the_naive_one_of_all_values(parts, capacity):
    merge = partial(merge_sketches, capacity=capacity)
    merged = reduce(merge, (sketch(part, capacity) for part in parts))
    expected = naive_buckets([item for part in parts for item in part], capacity)
    np.testing.assert_equal(list(zip(*merged[1:], strict=True)), expected)


@given(weighted_parts, st.sampled_from([0.125, 0.5, 0.75]))
def test_quantiles_equal_numpys_of_the_repeated_values(parts, level):
    arrays = [
        (np.array([v for v, _ in part], float), np.array([w for _, w in part], np.int64))
        for part in parts
    ]

    def sketch_of(_groups, ranges):
        sketches = (sketch_within([part], ranges, 4) for part in arrays)
        return reduce(partial(merge_sketches, capacity=4), sketches)

    repeated = np.concatenate([np.repeat(*part) for part in arrays])
    expected = np.quantile(repeated, level, method="averaged_inverted_cdf") if len(repeated) else 0
    np.testing.assert_allclose(find_quantiles(sketch_of, [level]), [expected], rtol=1e-14)
