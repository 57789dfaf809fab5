"""The `resident` conversation over loopback, with threads in place of Spark's tasks."""

import threading
from functools import partial

import pytest

from spark_hist_boost.cluster.resident import ResidentTransport
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.trees import program
from tests.local import fit, wide_sample

SETTINGS = ClusterSettings("127.0.0.1", "127.0.0.1", range(1), 20, False, False, 1 << 30)


class Threads:
    error = None

    def __init__(self, blocks, duty, program):
        hands = zip(*(block.deal(duty.workers, 0) for block in blocks), strict=True)
        self._threads = [
            threading.Thread(target=duty.serve, args=(program, rank, own, 1))
            for rank, own in enumerate(hands)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def running(self):
        return any(thread.is_alive() for thread in self._threads)

    def stop(self, grace_seconds):
        for thread in self._threads:
            thread.join(20)
        assert not self.running


@pytest.mark.parametrize(
    ("shared_from", "params"), [(0, {}), (1 << 40, {}), (0, {"split_method": "exact"})]
)
def test_three_tasks_give_the_one_worker_model(shared_from, params, monkeypatch):
    monkeypatch.setattr(program, "SHARED_FROM_BYTES", shared_from)
    grow = partial(fit, *wide_sample(), max_iter=3, **params)
    resident = grow(
        transport=lambda blocks: ResidentTransport(partial(Threads, blocks), 3, SETTINGS)
    )
    assert resident.same_as(grow())
