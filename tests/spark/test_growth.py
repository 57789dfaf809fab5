"""When a fit starts again with more workers, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from spark_hist_boost.progress import Progress
from spark_hist_boost.spark import growth


@pytest.mark.parametrize(
    ("total", "arrivals", "paused_after"),
    [
        (100, {}, None),
        (100, {5: 8}, 5),  # All that are wanted have come.
        (100, {5: 3, 7: 4}, 11),  # No more came for three seconds.
        (20, {15: 8}, None),  # Five seconds of work are not worth two start-ups of four.
    ],
)
def test_a_fit_pauses_once_the_arrivals_settle_and_pay(monkeypatch, total, arrivals, paused_after):
    now, slots = 0.0, 2
    monkeypatch.setattr(growth, "time", SimpleNamespace(monotonic=lambda: now))
    runner = SimpleNamespace(settings=SimpleNamespace(allocates_dynamically=False))
    watch = growth.Growth(runner, workers=2, wanted=8, available=lambda: slots, _opened=0.0)
    for done in range(total):
        now, slots = 4.0 + done, arrivals.get(done, slots)
        if watch.pays(Progress("training", done, total)):
            assert done == paused_after
            return
    assert paused_after is None
