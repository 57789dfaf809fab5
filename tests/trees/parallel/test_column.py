"""The column learner: the same trees from any number of workers, each with its own columns."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.collective.message import size_of
from spark_hist_boost.collective.roles import DictStore, StateLost
from spark_hist_boost.data.blocks import HASHES
from spark_hist_boost.data.column_blocks import joined
from spark_hist_boost.errors import FitError
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, fit, prepare, sample, wide_sample, workers

SAMPLED = {"subsampling_rate": 0.6, "feature_fraction": 0.8, "feature_subset_strategy": "0.7"}
HIST, EXACT = {"tree_learner": "column"}, {"split_method": "exact"}
LONG = {"max_iter": 40, "max_leaves": 8, **SAMPLED}


@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([0, 2, 3]),
    method=st.sampled_from(["hist", "exact"]),
    params=st.sampled_from([{}, SAMPLED, {"max_bins": 300, "max_memory_in_mb": 0}]),
    make=st.sampled_from([sample, partial(wide_sample, width=150)]),
    parts=st.integers(1, 6),
    transport=st.builds(workers, st.integers(1, 8), st.integers(1, 8), can_link=st.booleans()),
    sparse=st.booleans(),
)
def test_many_workers_give_the_one_worker_model(
    seed, classes, method, params, make, parts, transport, sparse
):
    """With bins, that is the data-parallel model."""
    rng = np.random.default_rng(seed)
    x, y = make(500, seed=seed, classes=classes)
    weights, repeated = np.exp(rng.normal(0, 2, 500)), rng.integers(0, 500, 1000)
    params = params | {"max_iter": 3, "max_leaves": 9, "min_instances_per_node": 5}
    grow = partial(fit, classify=classes > 0, categorical=[4], split_method=method, **params)
    alone = grow(x[repeated], y[repeated], weights[repeated])
    order = rng.permutation(repeated)
    placed = {"parts": parts, "sparse": sparse, "transport": transport}
    assert grow(x[order], y[order], weights[order], **HIST, **placed).same_as(alone)


@pytest.mark.parametrize("method", [HIST, EXACT])
def test_no_state_of_a_node_outlives_its_tree(method):
    x, y = sample(1000)
    grown = fit(x, y, transport=workers(3), max_iter=2, step_size=0.5, **method)
    residuals = y - fit(x, y, max_iter=1, step_size=0.5, **method).scores(x)[0]
    afresh = fit(x, residuals, max_iter=1, step_size=0.5, **method).trees
    second = grown.trees.query("tree == 1")
    assert second.gain.iloc[0] != grown.trees.gain.iloc[0]
    np.testing.assert_allclose(second.gain, afresh.gain, rtol=1e-9)


@pytest.mark.parametrize("method", [HIST, EXACT])
def test_the_shards_scores_are_the_models(method):
    x, y = wide_sample()
    grown = fit(x, y, categorical=[4], transport=workers(3), max_iter=6, **SAMPLED, **method)
    loss = np.mean((grown.scores(x)[0] - y) ** 2) / 2
    assert grown.learner.objective_history[-1] == pytest.approx(loss, rel=1e-12)


def laid_out(x, y, count, **params):
    learner, blocks, _ = prepare(chunked(x, y, parts=3, sparse=True), TreeSettings(**params))
    stores = [DictStore() for _ in range(count)]
    for part, store in enumerate(stores):
        learner.strategy.lay_out([block.hash_partition(count, 0)[part] for block in blocks], store)
    return stores


def test_each_worker_has_its_own_columns_and_an_even_share_of_the_entries():
    x, y = wide_sample()
    stores = laid_out(x, y, 4, **EXACT, min_instances_per_node=1)
    held = np.concatenate([store["bounds"][:, 0] for store in stores])
    assert sorted(held) == list(range(x.shape[1]))
    entries = [len(store["entries"]) for store in stores]
    assert sum(entries) == np.count_nonzero(x)
    assert max(entries) < np.mean(entries) + len(x)
    assert len(stores[-1]["bounds"]) > 5 * len(stores[0]["bounds"])  # the rarest columns


@pytest.mark.parametrize("method", [HIST, EXACT])
def test_a_workers_memory_for_columns_falls_with_their_number(method):
    for_rows = 36  # a label, a score, a gradient, a hessian and a place in the order
    x, y = np.random.default_rng(0).normal(size=(2000, 64)), np.arange(2000.0)
    one, eight = (
        max(size_of(store) - store["records"].nbytes for store in laid_out(x, y, count, **method))
        - for_rows * len(x)
        for count in (1, 8)
    )
    assert eight <= one / 8 * 1.05


def test_a_round_moves_about_a_bit_a_row():
    x, y = sample(80_000)
    traffic = fit(x, y, transport=workers(2, hosts=2), max_iter=3, max_depth=4, **EXACT).traffic
    levels, each_way = 3 * 4, 2 * len(x) / 8
    assert traffic.bytes_moved < levels * 2 * each_way * 1.5


@cache
def undisturbed_nodes(**method):
    return fit(*wide_sample(600, 100), **LONG | method).learner.ensemble().nodes


@pytest.mark.parametrize("method", [HIST, EXACT])
@pytest.mark.parametrize("lost_after", [0, 2, 30])
@pytest.mark.parametrize("can_link", [False, True])
def test_fewer_workers_take_over_after_a_loss(method, lost_after, can_link):
    params = LONG | method
    x, y = wide_sample(600, 100)
    learner, blocks, row_checksum = prepare(chunked(x, y, parts=2), TreeSettings(**params))
    parts = [part for block in blocks for part in block.hash_partition(3, 0)]
    snapshots = []

    class Failing(LocalTransport):
        def ask(self, request):
            if len(learner.objective_history) > lost_after:
                raise StateLost("a worker was lost")
            return super().ask(request)

    def next_transport(loss):
        snapshots.append(learner.snapshot())
        return LocalTransport(parts, 2) if loss else Failing(blocks, 3, can_link=can_link)

    train(learner, learner.strategy, next_transport, row_checksum)
    assert learner.ensemble().nodes == undisturbed_nodes(**method)
    assert (snapshots[1]["saved_after"] > 0) == (lost_after == 30)
    assert learner.snapshot()["bitmaps"].nbytes < 9 * len(x)


@pytest.mark.parametrize("can_link", [False, True])
def test_a_block_that_one_worker_lacks_is_an_error(can_link):
    learner, blocks, row_checksum = prepare(chunked(*sample(), parts=2), TreeSettings(**EXACT))

    class Lossy(LocalTransport):
        def _build_workers(self, strategy, count):
            whole = super()._build_workers(strategy, count)
            self._blocks = blocks.chunks[:1]
            return [whole[0], super()._build_workers(strategy, count)[1]]

    with pytest.raises(FitError, match="not deterministic"):
        train(
            learner, learner.strategy, lambda _: Lossy(blocks, 2, can_link=can_link), row_checksum
        )


def test_rows_with_the_same_hash_are_in_one_order_on_all_workers():
    _, blocks, _ = prepare(chunked(*sample(60), parts=4), TreeSettings(**EXACT))
    for block in blocks:
        block.by_row[HASHES] %= np.uint64(7)
    forwards, backwards = joined(blocks), joined(blocks.chunks[::-1])
    np.testing.assert_array_equal(forwards.by_row["labels"], backwards.by_row["labels"])
