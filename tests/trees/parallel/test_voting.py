"""The voting learner: nearly the same model for fewer bytes, and repeatably so."""

from functools import partial

import numpy as np
import pytest

from tests.local import Forgetful, fit, wide_sample, workers

FOUR = workers(4)


@pytest.mark.parametrize("params", [{}, {"feature_fraction": 0.5, "subsampling_rate": 0.7}])
@pytest.mark.parametrize("classes", [0, 3])
def test_one_voter_elects_the_best_split(classes, params):
    x, y = wide_sample(classes=classes)
    train = partial(fit, x, y, classify=classes > 0, categorical=[4], max_iter=3, **params)
    assert train(tree_learner="voting", top_k=2).same_as(train())


def test_several_voters_lose_little():
    x, y = wide_sample(9000, 1500)
    train = partial(fit, x[:6000], y[:6000], sparse=True, max_iter=25, max_bins=31)
    plain, voted = train(), train(tree_learner="voting", transport=workers(2))
    errors = [np.mean((fitted.scores(x[6000:])[0] - y[6000:]) ** 2) for fitted in (plain, voted)]
    assert errors[1] < 1.03 * errors[0]


def test_voters_send_far_less():
    train = partial(fit, *wide_sample(20_000, 1500), sparse=True, max_iter=2, max_bins=31)
    train = partial(train, transport=workers(4, hosts=4))
    assert (
        train(tree_learner="voting", top_k=5).traffic.bytes_moved < train().traffic.bytes_moved / 2
    )


def test_a_vote_depends_on_the_workers_alone():
    x, y = wide_sample()
    order = np.random.default_rng(0).permutation(len(x))
    train = partial(fit, max_iter=3, tree_learner="voting", top_k=3)
    first = train(x, y, transport=FOUR)
    forgetful = partial(Forgetful, threads=4)
    assert train(x[order], y[order], parts=3, transport=forgetful).same_as(first)
    assert train(x, y, transport=workers(4, hosts=3)).same_as(first)
    assert train(x, y, transport=FOUR, max_memory_in_mb=0).same_as(first)


def test_a_vote_without_any_split():
    x, y = wide_sample(30)
    voted = fit(x, y, transport=FOUR, max_iter=2, tree_learner="voting")
    assert voted.trees.feature.tolist() == [-1, -1]


def test_more_seats_than_features_take_no_room():
    train = partial(fit, *wide_sample(300, 20), max_iter=1, tree_learner="voting", transport=FOUR)
    assert train(top_k=10**9).same_as(train(top_k=25))
