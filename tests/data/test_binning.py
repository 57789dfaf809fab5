import numpy as np
import pytest

from spark_hist_boost import InputError
from spark_hist_boost.data import features
from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.blocks import RowCoder
from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.stats import Profiler, Schema, StatsCollector
from tests.local import chunked

ROWS = 40_000
rng = np.random.default_rng(0)
SHAPES = {
    "normal": rng.normal(size=ROWS),
    "many scales": np.exp(rng.uniform(-300, 300, ROWS)),
    "tight cluster among scattered values": np.where(
        rng.random(ROWS) < 0.7, 1.7e12 + rng.random(ROWS), rng.uniform(0, 2e12, ROWS)
    ),
    "mostly zero": rng.normal(size=ROWS) * (rng.random(ROWS) < 0.2),
    "one frequent value": np.where(rng.random(ROWS) < 0.5, 0.3, rng.normal(size=ROWS)),
    "with missing and infinite": rng.permutation(
        np.append(rng.normal(size=ROWS - 300), [np.nan, np.inf, -np.inf] * 100)
    ),
}


def binned(x, max_bins=255, min_rows=1, categorical=(), **layout):
    dataset, schema = chunked(x, **layout), Schema(categorical=categorical)
    collector = StatsCollector(schema, LabelMean, Profiler(categorical, max_bins))
    stats = collector.conclude(dataset.aggregate(collector))
    bins = find_bins(dataset, stats, schema, max_bins, min_rows, 10)
    return bins, np.vstack(
        [b.by_row["bins"] for rows in dataset for b in bins.blocks(rows, RowCoder())]
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_bins_are_even_and_agree_with_their_edges(shape):
    values = SHAPES[shape]
    bins, codes = binned(values[:, None], parts=3)
    expected = np.where(np.isnan(values), 0, 1 + np.searchsorted(bins.edges, values))
    np.testing.assert_array_equal(codes[:, 0], expected)
    assert 240 <= len(bins.edges) + 1 <= 255
    distinct, counts = np.unique(values, return_counts=True)
    spread = np.isin(values, distinct[counts <= 1000])
    assert np.bincount(expected[spread]).max() <= 3 * spread.sum() / 255
    assert not set(expected[spread]) & set(expected[np.isin(values, distinct[counts > 1000])])


def test_bins_depend_on_the_set_of_rows_alone():
    x = np.column_stack(list(SHAPES.values()))
    bins, _ = binned(x)
    shuffled = np.random.default_rng(1).permutation(x)
    for other, _ in binned(shuffled, parts=7), binned(np.sort(x, axis=0), parts=4, sparse=True):
        np.testing.assert_array_equal(other.edges, bins.edges)


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, np.inf, -np.inf, 1e300],
        [1.0, np.nextafter(1.0, 2), 5e-324, 0.0, -5e-324],
        [1.7e308, 1.79e308, -1.79e308],
        1.7e12 + np.arange(200),
    ],
)
def test_few_values_get_a_bin_each(values):
    _, codes = binned(np.array(values, float)[:, None])
    assert codes[:, 0].tolist() == (1 + np.argsort(np.argsort(values))).tolist()


@pytest.mark.parametrize("categorical", [(), range(6)])
def test_features_that_cannot_split_are_not_stored(categorical):
    x = np.zeros((100, 6))
    x[:, 1], x[:, 2], x[:4, 3], x[:5, 4] = 7, np.nan, 1, 1
    x[:50, 5] = np.nan
    assert binned(x, min_rows=5, categorical=categorical)[0].slots.tolist() == [4, 5]


@pytest.mark.parametrize("min_rows", [3, 8, 40])
def test_wide_data_keeps_just_the_features_that_fill_a_leaf(min_rows):
    x = 1.0 * (np.random.default_rng(0).random((200, 3000)) < 0.01)
    x[:, 0] = np.arange(200) < 40 * (min_rows < 40)
    frequent = np.flatnonzero(x.sum(axis=0) >= min_rows).tolist()
    slots = binned(x, min_rows=min_rows, parts=3, sparse=True)[0].slots.tolist()
    assert slots == (frequent or [0])  # With nothing to split on, one column stays.


def test_more_than_255_bins_take_two_bytes():
    _, codes = binned(SHAPES["normal"][:, None], max_bins=1000)
    assert codes.dtype == np.uint16
    assert 950 <= codes.max() <= 1000


def test_rare_categories_beyond_max_bins_join_the_missing_bin():
    values = np.repeat([-5.0, 3, 9e9, 8, 4, np.nan], [50, 40, 10, 9, 1, 2])
    bins, codes = binned(values[:, None], max_bins=2, categorical=[0], parts=3)
    assert bins.vocabularies[0].to_pylist() == [-5, 3, 9e9]
    assert codes[:, 0].tolist() == np.repeat([1, 2, 3, 0], [50, 40, 10, 12]).tolist()


@pytest.mark.parametrize("value", [0.5, np.inf, 2.0**53])
def test_a_category_that_is_no_whole_number_is_refused(value):
    with pytest.raises(InputError, match="'f0' is categorical, but has the value"):
        binned(np.array([[1.0], [value]]), categorical=[0])


def test_a_column_of_ids_is_refused_as_a_category(monkeypatch):
    monkeypatch.setattr(features, "MAX_DISTINCT", 50)
    with pytest.raises(InputError, match=r"'f0' has over .* categories"):
        binned(np.arange(100.0)[:, None], categorical=[0], parts=4)
