"""The `resident` conversation over loopback, with threads in place of Spark's tasks."""

import itertools
import socket
import threading
import time
from functools import partial

import numpy as np
import pytest

from spark_hist_boost.collective import resident, tracker
from spark_hist_boost.collective.communicator import memory_file
from spark_hist_boost.collective.loop import train
from spark_hist_boost.collective.resident import PeersUnreachable, ResidentTask, ResidentTransport
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.tracker import Tracker
from spark_hist_boost.collective.worker import DriverReducer, Worker
from spark_hist_boost.trees.train.protocol import OUTCOMES
from spark_hist_boost.trees.train.scored_rows import MAGNITUDES
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import Fit, chunked, fit, prepare, sample, wide_sample

SETTINGS = tracker.NetworkSettings("127.0.0.1", "127.0.0.1", range(1), timeout=20)


class InThreads(ResidentTransport):
    def __init__(self, blocks, workers, can_link=True, encrypted=False, most_threads=1):
        super().__init__(workers, SETTINGS, can_link=can_link)
        self._blocks, self._threads, self._most_threads = blocks, [], most_threads
        self._credentials = Credentials.new(encrypted=encrypted)

    def _launch(self, strategy):
        listener = Tracker(SETTINGS, range(self.costs.workers), self._credentials)
        self._start_tasks(ResidentTask(listener.address, SETTINGS, self.costs.can_link), strategy)
        return listener

    def _start_tasks(self, task, strategy):
        split = [block.hash_partition(self.costs.workers, 0) for block in self._blocks]
        for rank, parts in enumerate(zip(*split, strict=True)):
            threads = 1 + rank % self._most_threads
            build = partial(Worker.in_memory, strategy, parts, threads)
            self._threads.append(threading.Thread(target=task.run, args=(rank, build, threads)))
            self._threads[-1].start()

    def close(self):
        super().close()
        for thread in self._threads:
            thread.join(20)
            assert not thread.is_alive()


@pytest.mark.parametrize(("params", "encrypted"), [({}, True), ({"split_method": "exact"}, False)])
@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 1, 2], [0, 1, 0, 2, 1], range(7)])
def test_tasks_on_any_hosts_give_the_one_worker_model(hosts, params, encrypted, monkeypatch):
    """A task cannot open the file of one on another host, which has another name here."""
    find, found = resident._share_memory, {}

    def on_its_host(rank, allgather, held):
        def offered(line):
            lines = allgather(line)
            return [
                offer if hosts[n] == hosts[rank] or " " not in offer else f"x{offer}"
                for n, offer in enumerate(lines)
            ]

        memory, found[rank] = find(rank, offered, held)
        return memory, found[rank]

    monkeypatch.setattr(resident, "_share_memory", on_its_host)
    grow = partial(fit, *wide_sample(), max_iter=3, **params)
    assert grow(transport=partial(InThreads, workers=len(hosts), encrypted=encrypted)).same_as(
        grow()
    )
    assert found[0] == [str(hosts.index(host)) for host in hosts]


def test_hosts_that_cannot_listen_say_so_and_the_driver_merges_in_their_place(monkeypatch):
    def no_port(*_):
        raise OSError("no free port")

    def apart(rank, allgather, held):
        return held.enter_context(memory_file("apart")), allgather(str(rank))

    def failover(loss):
        losses.append(loss)
        return InThreads(blocks, 3, can_link=loss is None)

    monkeypatch.setattr(tracker, "Tracker", no_port)  # The driver has imported the real one.
    monkeypatch.setattr(resident, "_share_memory", apart)
    learner, blocks, row_checksum = prepare(chunked(*wide_sample()), TreeSettings(max_iter=3))
    losses = []
    fitted = Fit(learner, train(learner, learner.strategy, failover, row_checksum))
    assert fitted.same_as(fit(*wide_sample(), max_iter=3))
    assert list(map(type, losses[1:])) == [PeersUnreachable]


MISSHAPEN = {
    "short": lambda array: array[:-1] if array.ndim else array[None],
    "flat": lambda array: array.ravel() if array.ndim > 1 else array[None],
    "other type": lambda array: array.astype(np.float32),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("damage", MISSHAPEN.values(), ids=MISSHAPEN)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("can_link", [False, True])
def test_a_misshapen_answer_is_refused_and_the_fit_goes_on(workers, can_link, damage, monkeypatch):
    grow, answer = partial(fit, *wide_sample(300, 20), max_iter=1, max_leaves=3), Worker.answer
    expected, names, attempts = grow(), ["row_checksum", MAGNITUDES, "totals", "dense"], []
    if can_link:
        names = ["row_checksum", f"{OUTCOMES}.0.figures", f"{OUTCOMES}.0.masks"]

    def misshapen(worker, request):
        message, name = answer(worker, request), [*names, None][len(attempts) - 1]
        if name in message and message[name].size and next(turns) in damaged_turns:
            message[name] = damage(message[name])
        return message

    def transport(blocks):
        nonlocal turns
        turns = itertools.count()
        attempts.append(InThreads(blocks, workers, can_link))
        return attempts[-1]

    turns, damaged_turns = None, range(0, 1000, workers)
    monkeypatch.setattr(Worker, "answer", misshapen)
    assert grow(transport=transport).same_as(expected)
    assert len(attempts) == len(names) + 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_loss_keeps_the_error_that_caused_it(monkeypatch):
    def reduce(*_):
        raise KeyError("totals")

    def failover(loss):
        if loss:
            raise loss
        return InThreads(blocks, 1)

    learner, blocks, row_checksum = prepare(chunked(*sample(100)), TreeSettings())
    monkeypatch.setattr(DriverReducer, "reduce", reduce)
    with pytest.raises(StateLost, match=r"lost: KeyError\('totals'\)") as lost:
        train(learner, learner.strategy, failover, row_checksum)
    assert isinstance(lost.value.__cause__, KeyError)


@pytest.mark.parametrize("intrusion", ["no token", "wrong token", "stale attempt", "oversized"])
def test_a_caller_that_is_no_task_of_this_attempt_is_refused_and_the_fit_goes_on(intrusion):
    addresses, hung_up = [], []

    class Disturbed(InThreads):
        def _start_tasks(self, task, strategy):
            addresses.append(address := task.tracker)
            if not hung_up:
                hello = {
                    "no token": b"GET / HTTP/1.1\r\n".ljust(36),
                    "wrong token": bytes(36),
                    "stale attempt": Credentials.new(encrypted=False).token + bytes(4),
                    "oversized": address.credentials.token + bytes(4) + b"\xff" * 8,
                }[intrusion]
                hung_up.append(socket.create_connection((address.host, address.port), 5))
                hung_up[0].sendall(hello)
                if intrusion == "oversized":  # It has a rank, and must get it before the task does.
                    time.sleep(0.2)
            super()._start_tasks(task, strategy)

    grow = partial(fit, *wide_sample(300, 20), max_iter=2)
    assert grow(transport=partial(Disturbed, workers=2)).same_as(grow())
    assert len(addresses) == 1 + (intrusion == "oversized")
    with hung_up[0] as connection:
        assert connection.recv(100) == b""


def test_tasks_whose_quotas_give_them_different_threads_grow_the_same_trees():
    grow = partial(fit, *sample(), max_iter=3)
    assert grow(transport=partial(InThreads, workers=3, most_threads=2)).same_as(grow())
