"""Reports a fit's progress to the package's logger. The handlers in `display.py` show it."""

import logging
from contextvars import ContextVar
from dataclasses import dataclass, field

logger = logging.getLogger("spark_hist_boost")


@dataclass(frozen=True)
class Progress:
    """How far a fit has got. Its INFO log record carries it as `record.progress`."""

    phase: str  # "reading", "tuning", "calibrating", "binning" or "training"; empty if unreported
    done: int = 0  # iterations finished
    total: int = 0  # 0 in a phase that has no iterations
    objective: float | None = None  # mean training loss after `done` iterations
    metrics: dict[str, float] = field(default_factory=dict)  # validation metrics, by name

    def __str__(self) -> str:
        if self.objective is None:
            return self.phase
        metrics = "".join(f", validation {k} {v:.6g}" for k, v in self.metrics.items())
        return f"{self.phase} {self.done}/{self.total}, loss {self.objective:.6g}{metrics}"


latest: ContextVar[Progress] = ContextVar("progress")  # the last report of this thread's fit


def report(progress: Progress) -> None:
    """Log the progress, and keep it as the latest."""
    if progress.phase:
        latest.set(progress)
        logger.info("%s", progress, extra={"progress": progress})
