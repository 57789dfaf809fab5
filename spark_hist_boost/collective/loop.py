"""The driver loop, by which every model is trained over every transport.

The loop opens a transport and lets the learner run its rounds, with checkpoints and progress
reports in between. If a round is lost, it opens the next transport, and the learner goes on from
its snapshot.
"""

from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import numpy as np

from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.message import Message
from spark_hist_boost.collective.roles import (
    ROW_CHECKSUM,
    SENT,
    Learner,
    ParallelStrategy,
    StateLost,
    Transport,
    expected,
)
from spark_hist_boost.errors import FitError
from spark_hist_boost.interrupts import raise_if_interrupted
from spark_hist_boost.progress import report

# It returns the first transport (for None), and the next one after each loss. It raises to give up.
FailoverPolicy = Callable[[StateLost | None], Transport]


@dataclass
class Traffic:
    """How much a fit communicated."""

    transports: list[str] = field(default_factory=list)  # those that carried a round, in order
    rounds: int = 0
    bytes_moved: int = 0
    bytes_to_driver: int = 0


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

    def run(learner: Learner, strategy: ParallelStrategy, checkpoints: Checkpoints | None) -> None:
        loss, furthest = None, 0
        while True:
            with closing(failover(loss)) as transport:
                loss = None  # Its traceback holds the memory of the last attempt.
                exchange = _CheckedExchange(transport, row_checksum, traffic)
                before = furthest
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
                    loss = error
                    loss.after_progress = furthest > before
                finally:
                    traffic.bytes_moved += transport.bytes_moved
                    traffic.bytes_to_driver += transport.bytes_to_driver

    with nullcontext() if checkpoints is None else checkpoints.resuming(learner):
        run(learner, strategy, checkpoints)
        for successor, its_strategy in successors:
            run(successor, its_strategy, None)
    return traffic


class _CheckedExchange:
    """A transport as the learner sees it: each round's rows are checked, and its bytes counted."""

    def __init__(self, transport: Transport, row_checksum: np.ndarray, traffic: Traffic) -> None:
        self._transport, self._row_checksum, self._traffic = transport, row_checksum, traffic
        self.costs = transport.costs

    def ask(self, request: Message) -> Message:
        result, traffic = self._transport.ask(request), self._traffic
        answered = expected(result.pop(ROW_CHECKSUM), np.uint64, (2,))
        if answered.tolist() != self._row_checksum.tolist():
            raise FitError(
                f"Spark lost cached rows and computed other ones in their place ({answered[0]:,} "
                f"rows now, {self._row_checksum[0]:,} at first). The DataFrame is not "
                "deterministic: checkpoint it or write it out before fitting."
            )
        traffic.rounds += 1
        traffic.bytes_moved += int(expected(result.pop(SENT, np.array(0)), np.int64, ()))
        if traffic.transports[-1:] != [self._transport.name]:
            traffic.transports.append(self._transport.name)
        return result

    def consult(self, message: Message) -> Message:
        """Linked workers hold the parameters, and answer as to any request."""
        return (self._transport.ask if self.costs.can_link else self._transport.consult)(message)
