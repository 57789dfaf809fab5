"""How a fit notices that a worker is lost, and how often it tries again.

A worker that dies fails its Spark job or closes its connection. One that freezes does neither, so
two mechanisms watch for that. Both are set by `spark.histBoost.timeout`:

- Heartbeats cover work that may rightly take any time: a worker that is silent for one timeout is
  lost. Under `resident`, the other end of each connection listens (`collective/channel.py`). A task
  that reads the user's rows has no connection, so a `watchdog` process beside it listens.
- A `deadline` covers all other jobs, which are too many and too short to start a process for. It
  cancels a job that takes longer than one timeout and than ten times the fit's longest job so far.

One policy, `Retries`, covers every step of a fit: a pass over the rows, a round's job, or an
iteration of training. The fit ends at a step's eighth loss or eighth missed deadline. Each missed
deadline doubles the next, so a job that is merely slow gets to finish. At an iteration's fourth
loss, training moves from `resident` to `jobs`.
"""

import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from spark_hist_boost.collective.channel import Heartbeat
from spark_hist_boost.errors import FitError
from spark_hist_boost.spark.failures import SPARK_ERRORS

_ATTEMPTS = 8
_SLOWDOWN = 10
_RECANCEL_SECONDS = 0.5
_WATCHDOG = """
import os, select, signal, sys
worker = os.getppid()
while select.select([0], [], [], float(sys.argv[1]))[0]:
    if not os.read(0, 4096):
        sys.exit()
os.kill(worker, signal.SIGKILL)
"""


class DeadlineMissed(Exception):
    """A job was cancelled because it ran out of time."""


@dataclass
class Retries:
    """The failed attempts at one step of a fit."""

    step: str  # as the final error names it
    losses: int = 0
    missed_deadlines: int = 0

    def record(self, cause: str, *, missed_deadline: bool = False) -> None:
        """Count a failure, and raise a FitError if it was the last attempt."""
        if missed_deadline:
            self.missed_deadlines += 1
        else:
            self.losses += 1
        if max(self.losses, self.missed_deadlines) == _ATTEMPTS:
            failures = self.losses + self.missed_deadlines
            raise FitError(f"{self.step} failed {failures} times in a row: {cause}") from None

    def next_deadline(self, timeout: float, longest_job: float) -> float:
        return max(timeout, _SLOWDOWN * longest_job) * 2**self.missed_deadlines

    @property
    def is_half_used(self) -> bool:
        return self.losses >= _ATTEMPTS // 2


@contextmanager
def deadline(seconds: float | None, cancel: Callable[[], None]) -> Iterator[None]:
    """Cancel the block's jobs after `seconds`, which makes Spark kill their frozen workers."""
    ended, missed = threading.Event(), threading.Event()

    def watch() -> None:
        # A cancel is lost if it comes before the job is submitted, so it is repeated.
        while not ended.wait(_RECANCEL_SECONDS if missed.is_set() else seconds):
            missed.set()
            cancel()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except SPARK_ERRORS:
        if missed.is_set():
            raise DeadlineMissed(f"it had not ended after {seconds:.0f} s") from None
        raise
    except KeyboardInterrupt:
        cancel()
        raise
    finally:
        ended.set()
        watcher.join()


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """Have this process killed if it freezes within the block, so that Spark reruns its task."""
    command = [sys.executable, "-IS", "-c", _WATCHDOG, str(timeout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as listener:
        pipe = listener.stdin
        assert pipe is not None
        with closing(Heartbeat(lambda: pipe.write(b"."), timeout)):
            yield
