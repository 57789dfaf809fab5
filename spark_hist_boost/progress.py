"""Where a fit has got to. The library only logs it; whoever wants to show it adds a handler."""

import logging
from contextvars import ContextVar
from dataclasses import dataclass, field

logger = logging.getLogger("spark_hist_boost")


@dataclass(frozen=True)
class Progress:
    """Attached to INFO records as `record.progress`."""

    phase: str  # "reading", "binning" or "training"
    done: int = 0  # iterations finished
    total: int = 0  # 0 in a phase that has no iterations
    objective: float | None = None  # mean training loss after `done` iterations
    metrics: dict[str, float] = field(default_factory=dict)  # of the validation rows, by then

    def __str__(self) -> str:
        if self.objective is None:
            return self.phase
        metrics = "".join(f", validation {name} {own:.6g}" for name, own in self.metrics.items())
        return f"{self.phase} {self.done}/{self.total}, loss {self.objective:.6g}{metrics}"


latest: ContextVar[Progress] = ContextVar("progress")  # of this thread's fit


def report(progress: Progress) -> None:
    latest.set(progress)
    logger.info("%s", progress, extra={"progress": progress})
