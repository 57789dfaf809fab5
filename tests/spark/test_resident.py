"""The `resident` conversation over loopback, with threads in place of Spark's tasks."""

import itertools
import socket
import threading
from functools import partial

import numpy as np
import pytest

from spark_hist_boost.collective.communicator import memory_file
from spark_hist_boost.collective.loop import train
from spark_hist_boost.collective.reducers import DriverReducers
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.collective.worker import Worker
from spark_hist_boost.spark import tracker
from spark_hist_boost.spark.resident import ResidentTransport, Unlinked
from spark_hist_boost.spark.settings import ClusterSettings
from spark_hist_boost.trees.train.protocol import OUTCOMES
from spark_hist_boost.trees.train.scored_rows import MAGNITUDES
from spark_hist_boost.trees.train.settings import TreeSettings
from tests.local import Fit, chunked, fit, prepare, sample, wide_sample

SETTINGS = ClusterSettings("127.0.0.1", "127.0.0.1", range(1), 20, False, False, 1 << 30)


class Threads:
    error = None

    def __init__(self, blocks, duty, strategy):
        hands = zip(*(block.hash_partition(duty.workers, 0) for block in blocks), strict=True)
        self._threads = [
            threading.Thread(target=duty.serve, args=(strategy, rank, own, 1))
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


def resident(workers, **options):
    return lambda blocks: ResidentTransport(partial(Threads, blocks), workers, SETTINGS, **options)


@pytest.mark.parametrize("params", [{}, {"split_method": "exact"}])
@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 1, 2], [0, 1, 0, 2, 1], range(7)])
def test_tasks_on_any_hosts_give_the_one_worker_model(hosts, params, monkeypatch):
    """A task cannot open the file of one on another host, which has another name here."""
    find, found = resident._hosts_memory, {}

    def on_its_host(rank, allgather, held):
        def offered(line):
            lines = allgather(line)
            return [
                own if hosts[n] == hosts[rank] or " " not in own else f"x{own}"
                for n, own in enumerate(lines)
            ]

        memory, found[rank] = find(rank, offered, held)
        return memory, found[rank]

    monkeypatch.setattr(resident, "_hosts_memory", on_its_host)
    grow = partial(fit, *wide_sample(), max_iter=3, **params)
    assert grow(transport=resident(len(hosts))).same_as(grow())
    assert found[0] == [str(hosts.index(host)) for host in hosts]


def test_hosts_that_cannot_listen_say_so_and_the_driver_merges_in_their_place(monkeypatch):
    def no_port(*_):
        raise OSError("no free port")

    def apart(rank, allgather, held):
        return held.enter_context(memory_file("apart")), allgather(str(rank))

    def route(loss):
        losses.append(loss)
        return resident(3, may_link=loss is None)(blocks)

    monkeypatch.setattr(tracker, "Tracker", no_port)
    monkeypatch.setattr(resident, "_hosts_memory", apart)
    learner, blocks, row_checksum = prepare(chunked(*wide_sample()), TreeSettings(max_iter=3))
    losses = []
    fitted = Fit(learner, train(learner, learner.strategy, route, row_checksum))
    assert fitted.same_as(fit(*wide_sample(), max_iter=3))
    assert list(map(type, losses[1:])) == [Unlinked]


MISSHAPEN = {
    "short": lambda array: array[:-1] if array.ndim else array[None],
    "flat": lambda array: array.ravel() if array.ndim > 1 else array[None],
    "other type": lambda array: array.astype(np.float32),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("damage", MISSHAPEN.values(), ids=MISSHAPEN)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("may_link", [False, True])
def test_a_misshapen_answer_is_refused_and_the_fit_goes_on(workers, may_link, damage, monkeypatch):
    grow, answer = partial(fit, *wide_sample(300, 20), max_iter=1, max_leaves=3), Worker.answer
    expected, names, attempts = grow(), ["row_checksum", MAGNITUDES, "totals", "dense"], []
    if may_link:
        names = ["row_checksum", f"{OUTCOMES}.0.figures", f"{OUTCOMES}.0.masks"]

    def misshapen(worker, request):
        message, name = answer(worker, request), [*names, None][len(attempts) - 1]
        if name in message and message[name].size and next(turns) in damaged_turns:
            message[name] = damage(message[name])
        return message

    def transport(blocks):
        nonlocal turns
        turns = itertools.count()
        attempts.append(
            ResidentTransport(partial(Threads, blocks), workers, SETTINGS, may_link=may_link)
        )
        return attempts[-1]

    turns, damaged_turns = None, range(0, 1000, workers)
    monkeypatch.setattr(Worker, "answer", misshapen)
    assert grow(transport=transport).same_as(expected)
    assert len(attempts) == len(names) + 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_loss_keeps_the_error_that_caused_it(monkeypatch):
    def reduce(*_):
        raise KeyError("totals")

    def route(loss):
        if loss:
            raise loss
        return ResidentTransport(partial(Threads, blocks), 1, SETTINGS)

    learner, blocks, row_checksum = prepare(chunked(*sample(100)), TreeSettings())
    monkeypatch.setattr(DriverReducers, "reduce", reduce)
    with pytest.raises(StateLost, match=r"lost: KeyError\('totals'\)") as lost:
        train(learner, learner.strategy, route, row_checksum)
    assert isinstance(lost.value.__cause__, KeyError)


@pytest.mark.parametrize("intrusion", ["no token", "wrong token", "stale attempt", "oversized"])
def test_a_caller_that_is_no_task_of_this_attempt_is_refused_and_the_fit_goes_on(intrusion):
    invitations, hung_up = [], []

    def launch(blocks, duty, strategy):
        invitations.append(own := duty.invitation)
        if len(invitations) == 1 and intrusion == "stale attempt":
            raise StateLost
        if not hung_up:
            hello = {
                "no token": b"GET / HTTP/1.1\r\n".ljust(36),
                "wrong token": bytes(36),
                "stale attempt": invitations[0].token + bytes(4),
                "oversized": own.token + bytes(4) + b"\xff" * 8,
            }[intrusion]
            hung_up.append(socket.create_connection((own.host, own.port), 5))
            hung_up[0].sendall(hello)
        return Threads(blocks, duty, strategy)

    grow = partial(fit, *wide_sample(300, 20), max_iter=2)
    fitted = grow(transport=lambda blocks: ResidentTransport(partial(launch, blocks), 2, SETTINGS))
    assert fitted.same_as(grow())
    assert len(invitations) == 1 + (intrusion in ("stale attempt", "oversized"))
    with hung_up[0] as connection:
        assert connection.recv(100) == b""
