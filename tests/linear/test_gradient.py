"""A shard's loss and gradient, against the formulas."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from scipy.special import log_softmax

from spark_hist_boost.arena import Arena, is_mapped
from spark_hist_boost.collective.roles import DictStore
from spark_hist_boost.data.blocks import HASHES, LENGTHS, ArrayBlock
from spark_hist_boost.linear.gradient import GradientStep
from spark_hist_boost.linear.problem import Problem

ROWS, DENSE, SPARSE = 70_000, 2, 9000  # enough for several tiles and bands
CENTRES = np.array([0.5, -2.0])


def shard_of(outputs):
    rng = np.random.default_rng(outputs)
    lengths = rng.integers(0, 5, ROWS).astype(np.uint32)
    by_row = {
        "dense": rng.normal(size=(ROWS, DENSE)),
        "labels": rng.integers(0, max(outputs, 2), ROWS).astype(float),
        "weights": rng.uniform(0.5, 2, ROWS),
        "offsets": rng.normal(size=ROWS),
        HASHES: rng.integers(0, 2**63, ROWS).astype(np.uint64),
        LENGTHS: lengths,
    }
    keys = rng.integers(1 + DENSE, 1 + DENSE + SPARSE, lengths.sum()).astype(np.int32)
    return ArrayBlock(by_row, {"keys": keys, "values": rng.normal(size=len(keys))})


def stepped(blocks, weights, arena):
    """Return the loss, the gradient and the loaded shard."""
    empty, gradient = blocks[0].take(np.arange(0)), np.zeros(weights.shape)
    algorithm, store = (
        GradientStep(Problem(empty, CENTRES, 1.0, weights.shape[1])),
        DictStore(arena),
    )
    algorithm.lay_out(blocks, store)
    servers = SimpleNamespace(
        fetch=lambda **keys: weights[keys["weights"]],
        push=lambda _, keys, changes: np.add.at(gradient, keys, changes),
    )
    shard = algorithm.load(store)
    return algorithm.step(shard, servers), gradient, shard


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_gradient_is_the_formulas_whichever_block_comes_first(outputs, tmp_path):
    whole = shard_of(outputs)
    rows, entries = whole.by_row, whole.by_entry
    weights = np.random.default_rng(0).normal(0, 0.3, (1 + DENSE + SPARSE, outputs))
    places = np.arange(ROWS).repeat(rows[LENGTHS]), entries["keys"] - 1 - DENSE
    listed = sparse.coo_array((entries["values"], places), (ROWS, SPARSE))
    x = sparse.hstack([np.ones((ROWS, 1)), rows["dense"] - CENTRES, listed]).tocsr()
    margins = x @ weights + rows["offsets"][:, None]
    logs = log_softmax(np.pad(margins, [(0, 0), (outputs == 1, 0)]), axis=1)
    is_label = rows["labels"][:, None] == np.arange(logs.shape[1])
    errors = (np.exp(logs) - is_label)[:, -outputs:] * rows["weights"][:, None]

    blocks = whole.hash_partition(5, salt=0)
    loss, gradient, _ = stepped(blocks, weights, Arena())
    assert loss == pytest.approx(-rows["weights"] @ logs[is_label], rel=1e-12)
    np.testing.assert_allclose(gradient, x.T @ errors, rtol=1e-9, atol=1e-9)

    same_loss, same_gradient, shard = stepped(blocks[::-1], weights, Arena(1 << 19, tmp_path))
    assert is_mapped(shard.values)
    assert same_loss == loss
    np.testing.assert_array_equal(same_gradient, gradient)
