from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from tests.local import fit, sample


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
    ],
)
def test_damaged_trees_are_recognised(grown, damage):
    ensemble = grown.learner.ensemble()
    assert ensemble.is_sound(5)
    assert not replace(ensemble, nodes=damage(ensemble.nodes)).is_sound(5)
