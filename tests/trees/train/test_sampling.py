"""Samples of the rows, and of the columns of trees and nodes."""

import numpy as np
import pytest

from spark_hist_boost.trees.hist.batch import SEARCHES, Batch
from spark_hist_boost.trees.hist.layout import LIMIT, SALT, column_hashes
from spark_hist_boost.trees.train import sampling
from spark_hist_boost.trees.train.grower import NODE
from spark_hist_boost.trees.train.sampling import subset_size
from tests.local import fit
from tests.trees.variants import wide_problem


def test_row_sampling_draws_repeated_rows_one_by_one():
    x = np.repeat([0.0, 1.0], 5000)[:, None]
    trees = fit(x, x[:, 0], max_iter=20, subsampling_rate=0.3).trees
    counts = trees.query("node == 0")["count"]
    assert counts.between(2800, 3200).all()
    assert counts.nunique() > 10


def test_features_are_sampled_by_tree_and_by_node():
    x = np.random.default_rng(0).normal(size=(2000, 10))

    def splits(**params):
        return fit(x, 5 * x[:, 0] + x.sum(axis=1), max_iter=10, **params).trees.query(
            "feature >= 0"
        )

    by_tree, by_node = splits(feature_fraction=0.3), splits(feature_subset_strategy="1")
    assert by_tree.groupby("tree").feature.nunique().max() == 3 < by_tree.feature.nunique()
    assert by_node.groupby("tree").feature.nunique().min() > 5
    assert by_node.query("node == 0").feature.nunique() > 3
    assert not by_tree.equals(splits(feature_fraction=0.3, seed=1))


@pytest.mark.parametrize(
    ("strategy", "size"),
    {
        "auto": 100,
        "sqrt": 10,
        "log2": 7,
        "onethird": 34,
        "0.07": 7,
        "1.0": 100,
        "1": 1,
        "500": 100,
    }.items(),
)
def test_subset_sizes_are_mllibs(strategy, size):
    assert subset_size(strategy, 100) == size


def sampled(columns, sample):
    return column_hashes(np.arange(columns), sample[SALT]) <= sample[LIMIT]


def test_a_tree_samples_exactly_its_share():
    problem = wide_problem(feature_fraction=0.3)
    sampler, columns = sampling.ColumnSampler(problem), len(problem.layout)
    for iteration in range(3):
        sampler.sample_trees(iteration)
        assert sampled(columns, sampler.tree_samples[0]).sum() == round(0.3 * columns)


@pytest.mark.parametrize(("counted", "slack"), [(10**6, 0), (10, 60)])
def test_a_node_samples_its_share_or_among_very_many_columns_about_that(
    counted, slack, monkeypatch
):
    monkeypatch.setattr(sampling, "_COUNTED_COLUMNS", counted)
    problem = wide_problem(feature_subset_strategy="300")
    sampler, table = sampling.ColumnSampler(problem), np.zeros(2, NODE)
    batch = Batch.empty(2, sampler.sample_words)
    batch.sizes[SEARCHES], batch.searches["node"], table["key"] = 2, (0, 1), (1 << 20, 1 << 50)
    for step in sampler.steps(batch, table):
        step()
    first, second = (sampled(len(problem.layout), sample) for sample in batch.samples)
    assert abs(first.sum() - 300) <= slack
    assert (first & second).sum() < 2 * 300**2 / len(problem.layout)
