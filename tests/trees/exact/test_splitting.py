"""Exact splits, against XGBoost's exact method and against bins that hold one value each."""

import gzip
import json
from functools import partial

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from spark_hist_boost.collective.local import LocalTransport
from tests.local import fit, sample

exact = partial(fit, split_method="exact", min_instances_per_node=1)


def compared_nodes(x, y, *, classify, trees, depth):
    """Compare trees in order, and stop after one with a tie that float32 settles otherwise."""
    ours = exact(
        x,
        y,
        classify=classify,
        transport=partial(LocalTransport, threads=3),
        max_iter=trees,
        max_depth=depth,
        max_leaves=2**depth,
        step_size=0.3,
        reg_lambda=1.0,
        min_sum_hessian=1.0,
        min_split_gain=1e-6,  # as XGBoost has built in
    ).trees
    params = {"tree_method": "exact", "max_depth": depth, "base_score": y.mean(), "nthread": 1}
    params["objective"] = "binary:logistic" if classify else "reg:squarederror"
    booster = xgboost.train(params, xgboost.DMatrix(x, y), trees)
    compared = 0
    for number, dump in enumerate(booster.get_dump(dump_format="json", with_stats=True)):
        nodes = list(ours[ours.tree == number].itertuples())
        agreed, _ = agreeing_nodes(x, np.arange(len(x)), nodes, 0, json.loads(dump))
        compared += agreed
        if agreed < len(nodes):
            break
    return compared, len(ours)


def agreeing_nodes(x, rows, nodes, place, theirs):
    """Return how many nodes agree from `place` down, and the place after them. A tie has none."""
    node = nodes[place]
    assert node.count == len(rows)
    assert node.cover == pytest.approx(theirs["cover"], rel=1e-5)
    assert (node.feature < 0) == ("leaf" in theirs)
    if node.feature < 0:
        assert node.value == pytest.approx(theirs["leaf"], rel=1e-4, abs=1e-6)
        return 1, place + 1
    parent_score = (node.value / 0.3) ** 2 * (node.cover + 1)
    assert node.gain == pytest.approx(theirs["gain"], abs=2e-5 * (node.gain + parent_score))
    values, their_values = x[rows, node.feature], x[rows, int(theirs["split"][1:])]
    left = np.where(np.isnan(values), node.missingLeft, values <= node.threshold)
    below = their_values < np.float32(theirs["split_condition"])
    their_left = np.where(np.isnan(their_values), theirs["missing"] == theirs["yes"], below)
    children = {child["nodeid"]: child for child in theirs["children"]}
    sides = ("yes", "no") if (left == their_left).all() else ("no", "yes")
    if sides[0] == "no" and (left == their_left).any():
        later = (n for n in range(place + 1, len(nodes)) if nodes[n].depth <= node.depth)
        return 0, next(later, len(nodes))
    agreed, place = 1, place + 1
    for side, chosen in zip(sides, (left, ~left), strict=True):
        more, place = agreeing_nodes(x, rows[chosen], nodes, place, children[theirs[side]])
        agreed += more
    return agreed, place


@pytest.mark.parametrize("classes", [0, 2])
def test_trees_equal_xgboosts_on_continuous_data(classes):
    x, y = (array.astype(np.float32).astype(float) for array in sample(4000, classes=classes))
    compared, nodes = compared_nodes(x, y, classify=classes > 0, trees=8, depth=4)
    assert compared > nodes / 2


def test_trees_equal_xgboosts_on_agaricus(public_data):
    with gzip.open(public_data / "agaricus" / "agaricus.txt.train.gz", "rt") as file:
        lines = [line.split() for line in file]
    x, y = np.zeros((len(lines), 127)), np.array([float(line[0]) for line in lines])
    for row, line in zip(x, lines, strict=True):
        row[[int(entry.split(":")[0]) for entry in line[1:]]] = 1
    compared, nodes = compared_nodes(x, y, classify=True, trees=8, depth=4)
    assert compared > nodes / 2


@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([30, 900]),
    values=st.sampled_from([(-40, 40), (-2, 3), (1, 5), (-4, 0), (0, 2)]),
    missing=st.sampled_from([0, 0.2]),
    least=st.integers(1, 8),
    alpha=st.sampled_from([0.0, 0.7]),
)
def test_rows_are_parted_as_by_bins_of_one_value_each(seed, rows, values, missing, least, alpha):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(*values, (rows, 4)) * 1.0, rng.integers(0, 3, rows) * 1.0  # many ties
    x[rng.random(x.shape) < missing] = np.nan
    params = {"max_iter": 2, "min_instances_per_node": least, "reg_alpha": alpha}
    ours, binned = exact(x, y, **params), fit(x, y, **params)
    assert ours.trees.drop(columns="threshold").equals(binned.trees.drop(columns="threshold"))
    np.testing.assert_array_equal(ours.scores(x), binned.scores(x))


@pytest.mark.parametrize("classes", [0, 2])
@pytest.mark.parametrize("seed", range(4))
def test_no_stretch_that_holds_the_best_split_is_passed_over(seed, classes):
    x, y = sample(6000, seed, classes)
    weights = np.exp(np.random.default_rng(seed).normal(0, seed / 2, len(y)))
    params = {"classify": classes > 0, "max_iter": 3, "min_instances_per_node": 1}
    ours, binned = exact(x, y, weights, **params), fit(x, y, weights, max_bins=6000, **params)
    assert ours.trees.drop(columns="threshold").equals(binned.trees.drop(columns="threshold"))


@pytest.mark.parametrize(
    ("below", "above"),
    [(1.0, np.nextafter(1, 2)), (-5e-324, 0), (0, 5e-324), (1e308, np.inf), (-np.inf, np.inf)],
)
def test_any_two_float64_values_can_be_parted(below, above):
    x, y = np.array([[below], [above]] * 5), np.array([0.0, 1] * 5)
    np.testing.assert_array_equal(exact(x, y, max_iter=1, step_size=1).scores(x)[0], y)


def test_a_threshold_lies_midway_between_the_nodes_own_values():
    x = np.array([[0, 1], [0, 9], [1, 3], [1, 4.0]])
    splits = exact(x, np.array([0, 1, 50, 52.0]), max_iter=1).trees.query("feature == 1")
    assert splits.threshold.tolist() == [5, 3.5]


def test_a_boundary_that_bins_miss_is_found():
    x = np.random.default_rng(0).normal(size=(5000, 1))
    y = (x[:, 0] > np.sort(x[:, 0])[1234]) * 1.0
    assert exact(x, y, max_iter=1).trees["count"].tolist() == [5000, 1235, 3765]


@pytest.mark.parametrize("value", [0.0, 3.0, np.nan])
def test_constant_features_give_stumps(value):
    assert len(exact(np.full((9, 2), value), np.arange(9.0), max_iter=2).trees) == 2
