"""Each loss and mode gives the same trees on any workers, by any learner, and after a fault."""

from functools import cache, partial

import pytest

from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import StateLost
from tests.local import Forgetful, workers
from tests.trees.variants import NAMES, fit_variant

pytestmark = pytest.mark.parametrize("name", NAMES)
THREE = workers(3)


@cache
def reference(name, wide=False, **settings):
    fitted = fit_variant(name, wide, **settings)
    assert (fitted.trees.feature >= 0).sum() > 10
    return fitted


def failing(*rounds, can_link=False):
    """Return a maker of transports that are lost in these rounds, counted over all of them."""
    asked = []

    class Failing(LocalTransport):
        def ask(self, request):
            asked.append(1)
            if len(asked) in rounds:
                raise StateLost("injected")
            return super().ask(request)

    return partial(Failing, threads=2, can_link=can_link)


@pytest.mark.parametrize("learner", ["data", "column"])
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("transport", [THREE, workers(5, hosts=3), workers(3, can_link=False)])
def test_workers_order_and_learner_make_no_difference(name, learner, wide, transport):
    fitted = fit_variant(
        name, wide, shuffled=True, parts=4, sparse=wide, transport=transport, tree_learner=learner
    )
    assert fitted.same_as(reference(name, wide))


def test_exact_splits_are_the_same_on_any_workers(name):
    fitted = fit_variant(name, shuffled=True, parts=4, transport=THREE, split_method="exact")
    assert fitted.same_as(reference(name, split_method="exact"))


@pytest.mark.parametrize("settings", [{}, {"split_method": "exact"}])
@pytest.mark.parametrize(
    "transport",
    [
        lambda: failing(3, 11, 12, 24, 33),
        lambda: failing(1, 3, 6, 7, can_link=True),
        lambda: Forgetful,
    ],
)
def test_rebuilt_shards_go_on_to_the_same_trees(name, settings, transport):
    fitted = fit_variant(name, transport=transport(), **settings)
    assert fitted.same_as(reference(name, **settings))


def test_voting_learns_nearly_as_much(name):
    start, *_, end = reference(name).learner.objective_history
    voted = fit_variant(name, transport=THREE, tree_learner="voting").learner.objective_history
    assert voted[0] == start
    assert start - voted[-1] > 0.8 * (start - end) > 0


def test_low_precision_is_the_same_on_any_workers_and_near_to_full_precision(name):
    low = partial(fit_variant, name, gradient_precision="low", shuffled=True, parts=4)
    expected = reference(name, gradient_precision="low")
    assert low(transport=failing(4, 11)).same_as(expected)
    assert low(transport=failing(3, can_link=True)).same_as(expected)
    assert low(transport=THREE, tree_learner="column").same_as(expected)
    full = reference(name)
    assert expected.same_as(full) == (name in ("absolute", "huber", "forest", "ties"))  # robust
    assert expected.learner.objective_history == pytest.approx(full.learner.objective_history, 0.02)
