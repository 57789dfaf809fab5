"""Faults from outside a fit, timed by its progress reports."""

import logging
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from spark_hist_boost.progress import logger


def after_iteration(iteration, act):
    return _when(lambda progress: progress.total and progress.done == iteration, act)


def once_read(act):
    return as_phase_begins("binning", act)


def as_phase_begins(phase, act):
    return _when(lambda progress: progress.phase == phase, act)


@contextmanager
def _when(condition, act):
    """Call `act` once, on the fit's own thread."""
    acted = []

    class Trigger(logging.Handler):
        def emit(self, record):
            progress = getattr(record, "progress", None)
            if progress and condition(progress) and not acted:
                acted.append(act())

    handler, level = Trigger(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield acted
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    assert acted


def descendants(argument, condition=lambda _: True):
    """Return the processes that this one started, directly or not, with this argument."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if argument in child.cmdline() and condition(child):
                found.append(child)
    return found


def resident_workers():
    """Return the Python workers that are connected to this process."""
    ours = {connection.laddr for connection in psutil.Process().net_connections("tcp")}
    return descendants(
        "pyspark.daemon", lambda w: ours & {c.raddr for c in w.net_connections("tcp")}
    )


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def python_workers(condition=lambda _: True):
    """Return the Python workers, which Spark's daemon forks."""
    return descendants(
        "pyspark.daemon", lambda w: "pyspark.daemon" in w.parent().cmdline() and condition(w)
    )


def executors():
    return descendants("--executor-id")


def in_mid_task(strike):
    """Return an act that strikes the next Python worker seen at work, while the fit goes on."""

    def wait_and_strike():
        while not (busy := python_workers(lambda worker: worker.status() == psutil.STATUS_RUNNING)):
            time.sleep(0.002)
        with suppress(psutil.NoSuchProcess):
            strike(busy[0])

    def act():
        (thread := threading.Thread(target=wait_and_strike, daemon=True)).start()
        return thread

    return act


def kill_its_executor(worker):
    worker.parent().parent().kill()
