"""What an executor that is killed halfway through `dense` costs us, and xgboost.spark."""

import argparse
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks import CORES, session, workloads
from benchmarks.races import CONTENDERS
from benchmarks.report import describe_machine, print_table
from benchmarks.trial import WARM_UP_SCALE
from spark_hist_boost import HistBoostClassifier
from spark_hist_boost.spark.failures import cause_of
from spark_hist_boost.spark.settings import task_slots

MOST_SLOWDOWN = 5  # a fit that takes this many times its undisturbed time is cancelled


class Strike(threading.Timer):
    """Kills an executor, and times its replacement."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds, self._strike)
        self.replaced_in = 0.0

    def _strike(self) -> None:
        children = psutil.Process().children(recursive=True)
        next(c for c in children if c.name() == "java" and "--executor-id" in c.cmdline()).kill()
        killed = time.monotonic()
        await_slots(lambda slots: slots < CORES)
        await_slots(lambda slots: slots == CORES)
        self.replaced_in = time.monotonic() - killed


def await_slots(condition: Callable[[int], bool]) -> None:
    while not condition(task_slots(session.local_spark())):
        time.sleep(0.1)


def timed(fit: Callable[[], Any], *timers: threading.Timer) -> tuple[float, Any]:
    """With the model, or the error."""
    started = time.monotonic()
    for timer in timers:
        timer.start()
    try:
        outcome = fit()
    except Exception as error:
        outcome = error
    for timer in timers:
        timer.cancel()
    return time.monotonic() - started, outcome


def measure(name: str, scale: float) -> list[str]:
    contender, context = CONTENDERS[name], session.local_spark().sparkContext

    def fit(rows: Any) -> Any:
        if name != "resident":
            return contender.fit(rows, contender.settings)
        # Our contender refuses a fit that changes its transport, as one may after a loss.
        params = contender.settings.for_hist_boost()
        return HistBoostClassifier(execution=name, numWorkers=CORES, **params).fit(rows)

    await_slots(lambda slots: slots == CORES)
    fit(contender.load(workloads.training_folder(WARM_UP_SCALE)))
    rows = contender.load(workloads.training_folder(scale))
    calm, expected = timed(lambda: fit(rows))
    strike = Strike(calm / 2)
    giving_up = threading.Timer(MOST_SLOWDOWN * calm, context.cancelAllJobs)
    seconds, outcome = timed(lambda: fit(rows), strike, giving_up)
    strike.join()
    if not strike.replaced_in:
        raise RuntimeError("no executor was killed")
    rows.unpersist()
    ratio = "" if isinstance(outcome, Exception) else f"{seconds / calm:.2f}"
    figures = (f"{own:.2f}" for own in (calm, seconds, strike.replaced_in))
    return [name, *figures, ratio, described(outcome, expected)]


def described(outcome: Any, expected: Any) -> str:
    if isinstance(outcome, Exception):
        return f"failed: {cause_of(outcome)[:120]}"
    if not hasattr(outcome, "treesToPandas"):
        return "finished"
    return "the same model" if outcome.treesToPandas().equals(expected.treesToPandas()) else "OTHER"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", nargs="+", default=["resident", "xgboost.spark"])
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    session.SPARK_ARGUMENTS += ["--conf", "spark.executor.memory=6g"]
    session.local_spark(f"local-cluster[{CORES},1,6144]")
    rows = [measure(name, options.scale) for name in options.only]
    session.local_spark().stop()
    print(describe_machine())
    header = ["contender", "undisturbed, s", "with the loss, s", "Spark's replacing, s"]
    print_table([*header, "ratio", "outcome"], rows)


if __name__ == "__main__":
    main()
