"""How a fit went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from spark_hist_boost.collective.loop import Traffic
from spark_hist_boost.progress import Progress, report


@dataclass(frozen=True)
class TrainingSummary:
    objectiveHistory: list[float]  # the mean training loss, by iteration
    numRows: int
    transports: list[str]  # in order of use
    rounds: int
    bytesMoved: int  # requests, answers and fetches
    bytesToDriver: int  # the part of those that the driver received
    secondsByPhase: dict[str, float]
    totalIterations: int
    metricHistory: dict[str, list[float]] = field(default_factory=dict)  # as the model's
    bestIteration: int | None = None
    converged: bool | None = None  # of logistic regression: whether it reached the optimum


class PhaseClock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        report(Progress(name))
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def summary(
        self, history: list[float], rows: int, traffic: Traffic, *, from_start: bool = True
    ) -> TrainingSummary:
        """`from_start` if the history begins before the first iteration."""
        moved = traffic.transports, traffic.rounds, traffic.bytes_moved, traffic.bytes_to_driver
        return TrainingSummary(
            history, rows, *moved, self.seconds, max(len(history) - from_start, 0)
        )
