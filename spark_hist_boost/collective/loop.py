"""The driver loop, by which every model is trained over every transport.

The loop opens a transport and lets the learner run its rounds, with the callback, checkpoints and
progress reports in between. If a round is lost, it opens the next transport, and the learner goes
on from its snapshot.

Where the workers cannot call the driver, the loop is *delegated*: one of them runs it for a
*segment* of the fit, and hands the learner back. The driver then reports that segment's progress,
writes any checkpoint, and starts the next segment. If the callback stops the fit within a segment,
the learner that came back has gone too far, so the segment is run again, up to that iteration.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from spark_hist_boost.collective.callback import Callback
from spark_hist_boost.collective.checkpoints import Checkpoints
from spark_hist_boost.collective.message import Message, size_of
from spark_hist_boost.collective.roles import (
    ROW_CHECKSUM,
    SENT,
    Learner,
    ParallelStrategy,
    Paused,
    StateLost,
    Transport,
    expected,
)
from spark_hist_boost.errors import FitError
from spark_hist_boost.interrupts import raise_if_interrupted
from spark_hist_boost.progress import Progress, report

# A segment trains for this many seconds at least, and for this many times its start-up. One that
# ends for a checkpoint may be shorter.
_SEGMENT_SECONDS, _SEGMENT_STARTUPS, _CHECKPOINT_STARTUPS = 10.0, 10, 3
_LAUNCH_SECONDS = 0.5  # the part of a start-up that a worker does not see

# After an iteration: the progress and, where it can be had, a way to get the learner's state.
_Iteration = tuple[Progress, Callable[[], Message] | None]


class StateTooLarge(StateLost):
    """A delegated fit cannot hand its state back, and so cannot write checkpoints."""


@dataclass
class Traffic:
    """How much a fit communicated."""

    transports: list[str] = field(default_factory=list)  # those that carried a round, in order
    rounds: int = 0
    bytes_moved: int = 0
    bytes_to_driver: int = 0

    def add(self, other: "Traffic") -> None:
        self.transports += [name for name in other.transports if [name] != self.transports[-1:]]
        self.rounds += other.rounds
        self.bytes_moved += other.bytes_moved
        self.bytes_to_driver += other.bytes_to_driver


@dataclass
class Segment:
    """A part of a fit that a worker runs in the driver's place. It travels there and back."""

    learner: Learner
    strategy: ParallelStrategy
    row_checksum: np.ndarray
    checkpoint_due: float  # the iterations after which the next checkpoint is due
    is_first: bool  # The first checkpoint is written on time, whatever it costs.
    most_state_bytes: int
    last: float  # the iteration at which the callback has stopped the fit
    progress: list[Progress] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    state: Message | None = None  # the learner's, if the segment paused
    loss: StateLost | None = None

    def run(self, transport: Transport) -> None:
        """Train until the fit ends, a round is lost, or it is time to report."""
        exchange = _CheckedExchange(transport, self.row_checksum)
        started, can_pause = time.monotonic(), True
        try:
            for progress in exchange.run(self.learner, self.strategy):
                if not self.progress:
                    startup, started = time.monotonic() - started, time.monotonic()
                self.progress.append(progress)
                if progress.done >= self.last:
                    self.learner.finish(exchange)
                    return
                has_lasted = time.monotonic() - started > self._least_seconds(startup)
                if can_pause and has_lasted and progress.done < progress.total:
                    can_pause = self._keep_state(self.learner.state(exchange))
                    if can_pause:
                        return
        except StateLost as loss:
            self.loss = loss
        finally:
            self.traffic = exchange.traffic()

    def goes_beyond(self, iteration: float) -> bool:
        """Return whether a segment that has been run did anything but end at this iteration."""
        return self.progress[-1].done > iteration or bool(self.state or self.loss)

    def _least_seconds(self, startup: float) -> float:
        startup += _LAUNCH_SECONDS
        if self.progress[-1].done >= self.checkpoint_due:
            return 0.0 if self.is_first else _CHECKPOINT_STARTUPS * startup
        return max(_SEGMENT_SECONDS, _SEGMENT_STARTUPS * startup)

    def _keep_state(self, state: Message) -> bool:
        """Return whether the state can travel. If not, only a fit without checkpoints goes on."""
        if (size := size_of(state)) <= self.most_state_bytes:
            self.state = state
        elif self.checkpoint_due < math.inf:
            raise StateTooLarge(
                f"a checkpoint of {size >> 20:,} MB is too large for a task's result"
            )
        return self.state is not None


class Delegate(ABC):
    """Has a worker run a segment, over a transport of that worker's own."""

    most_state_bytes: int

    @abstractmethod
    def run(self, segment: Segment) -> Segment:
        """Return a copy of the segment that has been run, or raise StateLost."""

    @abstractmethod
    def close(self) -> None: ...


# It returns the first transport (for None), and the next one after each loss. It raises to give up.
FailoverPolicy = Callable[[StateLost | None], Transport | Delegate]


def train(
    learner: Learner,
    strategy: ParallelStrategy,
    failover: FailoverPolicy,
    row_checksum: np.ndarray,
    checkpoints: Checkpoints | None = None,
    successors: Iterable[tuple[Learner, ParallelStrategy]] = (),
    callback: Callback | None = None,
) -> Traffic:
    """Run `learner` to its end. A round counts only if its rows add up to `row_checksum`.

    `successors` then run on the same blocks. Until they end, `learner`'s checkpoints are kept.
    """
    traffic, callback = Traffic(), callback or Callback()
    with nullcontext() if checkpoints is None else checkpoints.resuming(learner):
        callback.heard = checkpoints.done if checkpoints else 0
        _Loop(learner, strategy, row_checksum, checkpoints, callback, traffic).run(failover)
        for successor, its_strategy in () if callback.has_stopped else successors:
            _Loop(successor, its_strategy, row_checksum, None, callback, traffic).run(failover)
    return traffic


@dataclass
class _Loop:
    """One learner's training, over as many transports as it takes."""

    learner: Learner
    strategy: ParallelStrategy
    row_checksum: np.ndarray
    checkpoints: Checkpoints | None
    callback: Callback
    traffic: Traffic
    segments: int = 0
    reported: Progress | None = None

    def run(self, failover: FailoverPolicy) -> None:
        loss, furthest = None, 0
        while True:
            with closing(failover(loss)) as opened:
                loss = None  # Its traceback holds the memory of the last attempt.
                before = furthest
                attempt = (
                    self._through(opened) if isinstance(opened, Delegate) else self._over(opened)
                )
                try:
                    for progress, state in attempt:
                        furthest = max(furthest, progress.done)
                        if not self.callback.has_stopped:  # Otherwise the fit only catches up.
                            self._announce(progress, state)
                        raise_if_interrupted()
                    return
                except StateLost as error:
                    raise_if_interrupted()
                    loss = error
                    loss.after_progress = furthest > before

    def _announce(self, progress: Progress, state: Callable[[], Message] | None) -> None:
        """The callback comes first, so that a checkpoint has only what it has let pass."""
        self.callback.hear(progress)
        if state and self._checkpoint_due() <= progress.done < progress.total:
            assert self.checkpoints is not None
            self.checkpoints.save(progress.done, state())
        if progress != self.reported:  # An attempt starts where the last one ended.
            self.reported = progress
            report(progress)

    def _checkpoint_due(self) -> float:
        """Return the number of iterations after which the next checkpoint is to be written."""
        if self.checkpoints is None or self.callback.has_stopped:
            return math.inf
        return self.checkpoints.due

    def _over(self, transport: Transport) -> Iterator[_Iteration]:
        exchange = _CheckedExchange(transport, self.row_checksum)
        state, paused = partial(self.learner.state, exchange), None
        try:
            for progress in exchange.run(self.learner, self.strategy):
                yield progress, state
                if progress.done >= self.callback.last:
                    self.learner.finish(exchange)
                    break
                if progress.done < progress.total and transport.wants_pause(progress):
                    paused = state()
                    break
        finally:
            self.traffic.add(exchange.traffic())
        self._pause(paused)

    def _through(self, delegate: Delegate) -> Iterator[_Iteration]:
        work = self.learner, self.strategy, self.row_checksum
        limits = self._checkpoint_due(), not self.segments, delegate.most_state_bytes
        segment = delegate.run(Segment(*work, *limits, self.callback.last))
        self.segments += 1
        self.traffic.add(segment.traffic)
        for progress in segment.progress:
            has_state = segment.state is not None and progress is segment.progress[-1]
            yield progress, partial(dict, segment.state or {}) if has_state else None
        if self.callback.last < segment.last and segment.goes_beyond(self.callback.last):
            raise Paused  # Our learner is still as it was before the segment.
        vars(self.learner).update(vars(segment.learner))  # Our caller holds this object.
        if segment.loss is not None:
            raise segment.loss
        self._pause(segment.state)

    def _pause(self, state: Message | None) -> None:
        """Unless the fit has ended, make the learner go on from this state with new workers."""
        if state is not None:
            self.learner.resume(state)
            raise Paused


class _CheckedExchange:
    """A transport as the learner sees it: each round's rows are checked, and its bytes counted."""

    def __init__(self, transport: Transport, row_checksum: np.ndarray) -> None:
        self._transport, self._row_checksum = transport, row_checksum
        self.costs = transport.costs
        self._rounds = self._bytes_between_workers = 0

    def run(self, learner: Learner, strategy: ParallelStrategy) -> Iterator[Progress]:
        self._transport.start(strategy, learner.snapshot)
        return learner.learn(self)

    def ask(self, request: Message) -> Message:
        result = self._transport.ask(request)
        answered = expected(result.pop(ROW_CHECKSUM), np.uint64, (2,))
        if answered.tolist() != self._row_checksum.tolist():
            raise FitError(
                f"Spark lost cached rows and computed other ones in their place ({answered[0]:,} "
                f"rows now, {self._row_checksum[0]:,} at first). The DataFrame is not "
                "deterministic: checkpoint it or write it out before fitting."
            )
        self._rounds += 1
        self._bytes_between_workers += int(expected(result.pop(SENT, np.array(0)), np.int64, ()))
        return result

    def consult(self, message: Message) -> Message:
        """Linked workers hold the parameters, and answer as to any request."""
        return (self._transport.ask if self.costs.can_link else self._transport.consult)(message)

    def traffic(self) -> Traffic:
        transport, names = self._transport, [self._transport.name] if self._rounds else []
        moved = transport.bytes_moved + self._bytes_between_workers
        return Traffic(names, self._rounds, moved, transport.bytes_to_driver)
