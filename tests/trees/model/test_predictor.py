from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from spark_hist_boost.data.features import Features, Row
from spark_hist_boost.data.matrix import DenseMatrix, SparseMatrix
from spark_hist_boost.trees.model.ensemble import LEAF, XGBOOST, Conventions, Ensemble, TreeNode
from spark_hist_boost.trees.model.predictor import Predictor
from tests.local import fit, sample

CODES = 12  # in the vocabulary of slot 4


@pytest.fixture(scope="module")
def grown():
    return fit(*sample(classes=3), classify=True, categorical=[4], max_iter=4)


def walk(tree, row):
    node = tree[0]
    while node.feature >= 0:
        value = row[node.feature]
        if np.isnan(value) or (node.categories is not None and value not in range(9)):
            left = node.missingLeft
        else:
            left = value <= node.threshold if node.categories is None else value in node.categories
        node = tree[node.left if left else node.right]
    return node.value


def test_scores_equal_a_walk_down_the_table(grown):
    rng = np.random.default_rng(5)
    x, _ = sample(333, seed=9)
    odd = rng.random(x.shape) < 0.2
    x[odd] = rng.choice([np.nan, np.inf, -np.inf, 77, -0.0, *grown.trees.threshold], odd.sum())
    expected = np.repeat(grown.learner.ensemble().initial_scores[:, None], len(x), axis=1)
    for _, table in grown.trees.groupby("tree"):
        tree = list(table.itertuples())
        expected[tree[0].output] += [walk(tree, row) for row in x]
    np.testing.assert_array_equal(grown.scores(x), expected)


def random_trees(rng, leaves, values):
    """Return trees of these sizes, as nodes and as nested (node, left, right)."""
    nodes = []

    def grow(tree, size):
        node = TreeNode(tree, rng.normal(), 1.0, 1)
        if size == 1:
            nodes.append(node)
            return node, None, None
        node = node._replace(feature=int(rng.choice([0, 2, 4])), missing_left=rng.random() < 0.5)
        if node.feature == 4:
            node = node._replace(categories=np.flatnonzero(rng.random(CODES) < 0.5).tolist())
        else:
            node = node._replace(threshold=rng.choice(values))
        nodes.append(node)
        left = rng.integers(1, size)
        return node, grow(tree, left), grow(tree, size - left)

    return nodes, [grow(tree, size) for tree, size in enumerate(leaves)]


def leaf_of(tree, row, conventions):
    while (node := tree[0]).feature != LEAF:
        value = row[node.feature]
        if node.categories is not None:
            left = value in node.categories if value in range(CODES) else node.missing_left
        elif np.isnan(value) or (
            node.tree < conventions.missing_trees and conventions.is_missing(value)
        ):
            left = node.missing_left
        else:
            left = value <= node.threshold
        tree = tree[1 if left else 2]
    return node


@pytest.mark.parametrize("marker", [None, 0.0, 2.0, -np.inf, np.inf])
def test_every_kernel_finds_the_leaves_of_random_trees(marker):
    rng = np.random.default_rng(3)
    values = [*rng.normal(size=300), *[0.0, -0.0, 2.0, np.inf, -np.inf, np.nan] * 20]
    nodes, trees = random_trees(rng, [2, 1, 256, 257, 31, 700], values)
    conventions = Conventions() if marker is None else Conventions(XGBOOST, marker, 4)
    ensemble = Ensemble.of(nodes, np.array([0.5, -1.0]), {4: pa.array(np.arange(CODES) * 1.0)})
    predictor = Predictor.of(replace(ensemble, conventions=conventions))
    x = rng.choice(values, (515, 5))
    x[:, 4] = rng.choice([*range(CODES + 1), np.nan], len(x))

    found = [[leaf_of(tree, row, conventions) for row in x] for tree in trees]
    expected = np.repeat(ensemble.initial_scores[:, None], len(x), axis=1)
    for tree, leaves in enumerate(found):
        expected[tree % 2] += [leaf.value for leaf in leaves]
    dense = Features(DenseMatrix(x))
    for features in dense, Features(SparseMatrix(*dense.numbers.entries(), 5)):
        for stop in 515, 9, 8, 0:
            np.testing.assert_array_equal(
                predictor.scores(features.rows(0, stop)), expected[:, :stop]
            )
    by_row = [predictor.row_scores(Row(row, {}, False)) for row in x]
    np.testing.assert_array_equal(np.hstack(by_row), expected)
    in_order = [[n.value for n in nodes if (n.tree, n.feature) == (t, LEAF)] for t in range(6)]
    numbers = [[in_order[t].index(leaf.value) for leaf in found[t]] for t in range(6)]
    np.testing.assert_array_equal(predictor.leaves(dense), numbers)


def test_each_nodes_right_child_and_depth():
    nodes, trees = random_trees(np.random.default_rng(0), [1, 40, 1, 300, 2], [0.0])
    places, expected = {node.value: place for place, node in enumerate(nodes)}, []

    def visit(node, left, right, depth):
        expected.append((places[right[0].value] if right else -1, depth))
        for child in (left, right) if right else ():
            visit(*child, depth + 1)

    for tree in trees:
        visit(*tree, 0)
    assert list(zip(*Ensemble.of(nodes, np.zeros(1), {}).links, strict=True)) == expected


def test_no_trees_give_the_initial_score():
    x, y = sample(100)
    assert fit(x, y, max_iter=0).scores(x) == pytest.approx(y.mean())


def with_column(nodes, name, values):
    return nodes.set_column(nodes.schema.get_field_index(name), name, pa.array(values))


@pytest.mark.parametrize(
    "damage",
    [
        lambda nodes: nodes[:-1],
        lambda nodes: nodes[1:],
        lambda nodes: with_column(nodes, "feature", nodes["feature"].to_numpy() * 2),
        lambda nodes: with_column(nodes, "tree", nodes["tree"].to_numpy()[::-1]),
        lambda nodes: with_column(
            nodes, "categories", [c and [99] for c in nodes["categories"].to_pylist()]
        ),
        lambda nodes: with_column(
            nodes, "categories", [c and c * 2 for c in nodes["categories"].to_pylist()]
        ),
    ],
)
def test_damaged_trees_are_recognised(grown, damage):
    ensemble = grown.learner.ensemble()
    assert ensemble.is_sound(5)
    assert not replace(ensemble, nodes=damage(ensemble.nodes)).is_sound(5)
