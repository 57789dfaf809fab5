"""How a fit went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from spark_hist_boost.progress import Progress, report


@dataclass(frozen=True)
class TrainingSummary:
    objectiveHistory: list[float]  # the mean training loss at the start and after each iteration
    numRows: int
    transports: list[str]  # in order of use
    rounds: int
    bytesMoved: int  # requests, answers and fetches
    bytesToDriver: int  # the part of those that the driver received
    secondsByPhase: dict[str, float]

    @property
    def totalIterations(self) -> int:
        return len(self.objectiveHistory) - 1


class PhaseClock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        report(Progress(name))
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start
