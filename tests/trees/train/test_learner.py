from dataclasses import replace

import pytest

from spark_hist_boost.trees.train.learner import iterations_a_round
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import chunked, prepare, sample


@pytest.fixture(scope="module")
def problem():
    return prepare(chunked(*sample()), TreeSettings())[0].problem


def test_few_workers_risk_at_most_a_quarter_of_the_finished_trees(problem):
    counts = [iterations_a_round(problem, 64, done) for done in (0, 7, 8, 40)]
    assert counts == [1, 1, 2, 10]


def test_thousands_of_workers_need_few_rounds(problem):
    large, done = replace(problem, rows=10**9), 0
    for _ in range(3):
        done += iterations_a_round(large, 4096, done)
    assert done >= 100
