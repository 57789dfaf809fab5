"""The driver loop: every model trains here, over every transport."""

from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import numpy as np

from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import (
    SENT,
    Learner,
    ParallelStrategy,
    StateLost,
    Transport,
    expected,
)
from spark_hist_boost.collective.worker import ROW_CHECKSUM
from spark_hist_boost.errors import FitError
from spark_hist_boost.interrupts import raise_if_interrupted
from spark_hist_boost.progress import report

# Gives the first transport (for None), and the next one after each loss. It raises to give up.
FailoverPolicy = Callable[[StateLost | None], Transport]


@dataclass
class Traffic:
    transports: list[str] = field(default_factory=list)  # those that carried a round, in order
    rounds: int = 0
    bytes_moved: int = 0
    bytes_to_driver: int = 0


@dataclass
class _Exchange:
    transport: Transport
    row_checksum: np.ndarray
    traffic: Traffic

    def __post_init__(self) -> None:
        self.costs = self.transport.costs

    def ask(self, request: Message) -> Message:
        result = self.transport.ask(request)
        _check_rows(expected(result.pop(ROW_CHECKSUM), np.uint64, (2,)), self.row_checksum)
        self.traffic.rounds += 1
        self.traffic.bytes_moved += int(expected(result.pop(SENT, np.array(0)), np.int64, ()))
        if self.traffic.transports[-1:] != [self.transport.name]:
            self.traffic.transports.append(self.transport.name)
        return result

    def consult(self, message: Message) -> Message:
        return self.transport.consult(message)


def _check_rows(answered: np.ndarray, surveyed: np.ndarray) -> None:
    if answered.tolist() != surveyed.tolist():
        raise FitError(
            f"Spark lost cached rows and computed other ones in their place ({answered[0]:,} rows "
            f"now, {surveyed[0]:,} at first). The DataFrame is not deterministic: checkpoint it or "
            "write it out before fitting."
        )


def train(
    learner: Learner,
    strategy: ParallelStrategy,
    failover: FailoverPolicy,
    row_checksum: np.ndarray,
    checkpoints: Checkpoints | None = None,
    successors: Iterable[tuple[Learner, ParallelStrategy]] = (),
) -> Traffic:
    """Run `learner` to its end. A round counts only if its rows add up to `row_checksum`.

    `successors` then run on the same blocks. Until they end, `learner`'s checkpoints are kept.
    """
    traffic = Traffic()
    with nullcontext() if checkpoints is None else checkpoints.resuming(learner):
        _run(learner, strategy, failover, row_checksum, traffic, checkpoints)
        for successor in successors:
            _run(*successor, failover, row_checksum, traffic, None)
    return traffic


def _run(
    learner: Learner,
    strategy: ParallelStrategy,
    failover: FailoverPolicy,
    row_checksum: np.ndarray,
    traffic: Traffic,
    checkpoints: Checkpoints | None,
) -> None:
    loss, furthest = None, 0
    while True:
        with closing(failover(loss)) as transport:
            loss = None  # its traceback holds the memory of the last attempt
            exchange, before = _Exchange(transport, row_checksum, traffic), furthest
            try:
                transport.start(strategy, learner.snapshot)
                for progress in learner.learn(exchange):
                    furthest = max(furthest, progress.done)
                    if checkpoints is not None and checkpoints.is_due(progress):
                        checkpoints.save(progress.done, learner.state(exchange))
                    report(progress)
                    raise_if_interrupted()
                return
            except StateLost as error:
                raise_if_interrupted()
                loss, error.after_progress = error, furthest > before
            finally:
                traffic.bytes_moved += transport.bytes_moved
                traffic.bytes_to_driver += transport.bytes_to_driver
