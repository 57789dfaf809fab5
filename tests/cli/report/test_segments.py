"""The worst segments: real ones are found, and noise is not."""

import numpy as np
import pandas as pd
import pytest

from spark_hist_boost.cli.report.gains import Terms
from spark_hist_boost.cli.report.segments import worst_segments
from tests.cli.report.examples import comparison


def table(random, size):
    numbers = {f"x{index}": random.normal(size=size) for index in range(8)}
    return pd.DataFrame(numbers | {"shop": random.choice([*"abcdefghij"], size)})


def found(losses, columns, weights=None):
    weights = np.ones(len(losses)) if weights is None else weights
    segments, _ = worst_segments(Terms(losses, 2 * losses, weights, is_loss=True), columns)
    return [(one.feature, one.values) for one in segments]


@pytest.mark.parametrize("kind", ["squared", "heavy", "mostly equal", "weighted"])
def test_noise_is_seldom_listed(kind):
    alarms = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        noise = random.normal(size=500)
        losses = {"heavy": np.exp(2 * noise), "mostly equal": 1.0 * (noise > -1.3)}.get(
            kind, noise**2
        )
        weights = np.exp(random.normal(size=500)) if kind == "weighted" else None
        alarms += bool(found(losses, table(random, 500), weights))
    assert alarms <= 3


def test_noise_in_pairs_is_seldom_listed():
    tests = (comparison("aft", 200, seed) for seed in range(40))
    columns = table(np.random.default_rng(99), 200)
    alarms = [worst_segments(test.terms("concordance"), columns)[0] for test in tests]
    assert sum(map(bool, alarms)) <= 2


def test_a_bad_category_range_and_gap_are_found_once_each():
    random = np.random.default_rng(0)
    columns = table(random, 8000).assign(age=np.arange(8000) % 100.0)
    columns.loc[:799, "x0"] = np.nan
    factors = 1 + 3 * (columns.shop == "c") + 2 * columns.x0.isna() + (columns.age >= 80)
    losses = factors.to_numpy() * random.normal(size=8000) ** 2
    listed = found(losses, columns.assign(twin=columns.shop))
    assert listed == [("shop", "c"), ("x0", "missing"), ("age", "80 to 99")]


def test_one_bad_day_is_no_segment_of_a_later_period():
    random, days = np.random.default_rng(0), np.arange(40).repeat(200)
    columns = pd.DataFrame({"weekday": days % 7, "night": random.random(len(days)) < 0.2})
    losses = random.exponential(size=len(days)) + 4 * (days == 10) + columns.night.to_numpy()
    terms = Terms(losses, losses, np.ones(len(days)), is_loss=True)
    by_row, by_day = (
        {s.feature for s in worst_segments(terms, columns, x)[0]} for x in (None, days)
    )
    assert (by_row, by_day) == ({"weekday", "night"}, {"night"})


def test_a_few_bad_rows_are_no_segment():
    columns = pd.DataFrame({"shop": ["rare"] * 20 + ["a", "b"] * 500})
    assert found(np.where(columns.shop == "rare", 100.0, 1.0), columns) == []


def test_for_a_score_the_worst_is_the_lowest():
    columns = pd.DataFrame({"shop": ["a", "b"] * 200})
    scores = np.where(columns.shop == "a", 0.9, 0.5)
    (segment,), compared = worst_segments(Terms(scores, 0 * scores, np.ones(400), False), columns)
    assert (segment.values, segment.share, compared) == ("b", 0.5, 2)
