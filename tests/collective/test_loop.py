import gc
import itertools
import weakref
from functools import partial

import pytest

from spark_hist_boost import FitError
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.roles import Costs, StateLost
from tests.local import Forgetful, fit, sample

SETTINGS = {"max_iter": 6, "subsampling_rate": 0.7, "categorical": [4], "classify": True}


@pytest.fixture(scope="module")
def data():
    return sample(600, classes=3)


@pytest.fixture(scope="module")
def undisturbed(data):
    return fit(*data, **SETTINGS)


@pytest.mark.parametrize("fatal_rounds", [{0}, {1, 2, 3}, {5, 17, 30}, set(range(3, 90, 13))])
@pytest.mark.parametrize("linking", [[False], [True], [True, False], [False, True]])
def test_a_fit_goes_on_after_losses_to_the_same_model(data, undisturbed, fatal_rounds, linking):
    rounds, attempts, closed = itertools.count(), itertools.count(1), []

    class Mortal(LocalTransport):
        def __init__(self, blocks):
            self.name = f"attempt {(attempt := next(attempts))}"
            super().__init__(blocks, threads=attempt % 3 + 1)
            can_link = linking[attempt % len(linking)]
            self.costs = Costs(attempt % 2, self.costs.workers, 1 << 20, can_link)

        def gather(self, request):
            answer = super().gather(request)
            if next(rounds) in fatal_rounds:
                raise StateLost
            return answer

        def close(self):
            closed.append(self.name)
            super().close()

    assert fit(*data, transport=Mortal, **SETTINGS).same_as(undisturbed)
    assert len(closed) == next(attempts) - 1 > 1


def test_answering_each_request_twice_is_harmless(data, undisturbed):
    class Repeating(LocalTransport):
        def gather(self, request):
            super().gather(request)
            return super().gather(request)

    assert fit(*data, transport=partial(Repeating, can_link=False), **SETTINGS).same_as(undisturbed)


@pytest.mark.parametrize("method", [{}, {"tree_learner": "column"}, {"split_method": "exact"}])
def test_a_shard_can_be_rebuilt_before_any_round(data, method):
    settings = SETTINGS | method
    assert fit(*data, transport=Forgetful, **settings).same_as(fit(*data, **settings))


@pytest.mark.parametrize(
    "damage",
    [
        lambda blocks: blocks[1:],
        lambda blocks: [*blocks, blocks[0]],
        lambda blocks: [blocks[1], *blocks[1:]],  # as many rows, but other ones
    ],
)
def test_a_round_over_other_rows_is_refused(data, damage):
    with pytest.raises(FitError, match="not deterministic"):
        fit(*data, parts=4, transport=lambda blocks: LocalTransport(damage(list(blocks))))


def test_a_lost_attempt_is_freed_while_the_fit_goes_on(data):
    attempts, alive = [], []

    class Mortal(LocalTransport):
        def gather(self, request):
            if not attempts:
                attempts.append(weakref.ref(self))
                raise StateLost
            gc.collect()
            alive.append(attempts[0]() is not None)
            return super().gather(request)

    fit(*data, transport=Mortal, max_iter=1)
    assert alive == [False, False]
