"""Seeded schedules of faults over the in-process transport. Each must end in the same model."""

import random
import time
from collections import Counter
from functools import partial

import pytest

from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.collective.roles import Costs, OutOfStep, StateLost
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import Fit, chunked, prepare, wide_sample

pytestmark = pytest.mark.slow

FAULTS = ["drop request", "drop answer", "repeat", "late", "slow", "kill worker", "kill driver"]
LEARNERS = {
    "data": {},
    "low precision": {"gradient_precision": "low"},
    "goss": {"boosting_type": "goss", "step_size": 1.0, "subsampling_rate": 1.0},
    "dart": {"boosting_type": "dart", "drop_rate": 0.9},
    "column": {"tree_learner": "column"},
    "exact": {"split_method": "exact"},
}
SCHEDULES_EACH = 200


class DriverKilled(Exception):
    pass


class Schedule:
    def __init__(self, seed):
        self.random = random.Random(seed)
        rounds = self.random.sample(range(12), 4)
        self.faults = {number: self.random.choice(FAULTS) for number in rounds}
        self.round, self.injected = -1, Counter()

    def next_fault(self):
        self.round += 1
        self.injected[fault := self.faults.get(self.round)] += 1
        return fault


class Faulty(LocalTransport):
    """As under `jobs`, a shard that is out of step is rebuilt within the round.

    Linked workers get no request twice, and lose the round when one of them dies within it.
    """

    def __init__(self, blocks, schedule):
        choose, count = schedule.random.choice, schedule.random.randint(1, 4)
        super().__init__(blocks, count, hosts=schedule.random.randint(1, count))
        self.costs = Costs(choose([0, 1e-4, 1]), count, choose([1, 1 << 20]), choose([False, True]))
        self._schedule, self._asked = schedule, []

    def start(self, strategy, snapshot):
        super().start(strategy, snapshot)
        self._snapshot = snapshot

    def ask(self, request):
        fault, choose = self._schedule.next_fault(), self._schedule.random.choice
        self._asked.append(request)
        worker = choose(self._workers)
        match fault:
            case "drop request":
                raise StateLost
            case "kill driver":
                raise DriverKilled
            case "repeat" | "late" | "kill worker" if self.costs.can_link:
                worker.answer = dead
            case "repeat":
                worker.answer(request)
            case "late":  # an earlier request, as from a task that Spark had given up on
                self._deliver_late(worker, choose(self._asked), request)
            case "slow":
                worker.answer = partial(after_a_pause, worker.answer)
            case "kill worker":
                new = self._build_workers(self._strategy, len(self._workers))[
                    self._workers.index(worker)
                ]
                new.restore(self._snapshot())
                worker._shards = new._shards
        result = super().ask(request)
        if fault == "drop answer":
            raise StateLost
        return result

    def _deliver_late(self, worker, earlier, request):
        for message in (earlier, request):
            try:
                worker.answer(message)
            except OutOfStep:
                worker.restore(self._snapshot())


def dead(request):
    raise StateLost


def after_a_pause(answer, request):
    time.sleep(0.0005)
    return answer(request)


@pytest.mark.parametrize("name", LEARNERS)
def test_every_schedule_ends_with_the_same_model(name, tmp_path, monkeypatch):
    usual = {"max_iter": 3, "max_leaves": 5, "subsampling_rate": 0.8, "max_bins": 16}
    settings = TreeSettings(**usual | LEARNERS[name], min_instances_per_node=3)
    dataset, made = chunked(*wide_sample(200, 12, classes=2), parts=2), []
    monkeypatch.setattr(
        "spark_hist_boost.trees.train.fitting.TreeLearner",
        lambda *a: made.extend(a) or TreeLearner(*a),
    )
    learner, blocks, row_checksum = prepare(dataset, settings, classify=True, categorical=[4])
    expected = Fit(
        learner, train(learner, learner.strategy, lambda _: LocalTransport(blocks), row_checksum)
    )

    def survive(schedule):
        def failover(_loss):
            return Faulty(blocks, schedule)

        while True:
            learner = TreeLearner(*made)
            checkpoints = Checkpoints([tmp_path / file for file in FILE_NAMES], 1, {})
            try:
                traffic = train(learner, learner.strategy, failover, row_checksum, checkpoints)
                return Fit(learner, traffic)
            except DriverKilled:
                continue

    injected = Counter()
    for seed in range(SCHEDULES_EACH):
        schedule = Schedule(f"{name} {seed}")
        assert survive(schedule).same_as(expected), (seed, schedule.faults)
        injected += schedule.injected
    assert min(injected[fault] for fault in FAULTS) > 30
