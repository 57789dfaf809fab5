from functools import partial, reduce

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.data.sketch import find_quantiles, merge_sketches, sketch_within

values = st.one_of(
    st.floats(-1e300, 1e300, allow_subnormal=False), st.floats(1, 1.001), st.integers(-2, 2)
)
parts = st.lists(
    st.lists(st.tuples(values, st.integers(1, 4)), max_size=30), min_size=1, max_size=3
)


@given(parts, st.sampled_from([0.125, 0.5, 0.75]))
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
    np.testing.assert_allclose(find_quantiles(sketch_of, 1, level), [expected], rtol=1e-14)
