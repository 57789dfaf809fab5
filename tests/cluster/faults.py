"""Faults from outside a fit, timed by its progress reports."""

import logging
import time
from contextlib import contextmanager

import psutil

from spark_hist_boost.progress import logger


@contextmanager
def after_iteration(iteration, act):
    """Call `act` once, on the fit's own thread."""
    acted = []

    class Trigger(logging.Handler):
        def emit(self, record):
            progress = getattr(record, "progress", None)
            if progress and progress.total and progress.done == iteration and not acted:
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


def resident_workers():
    """This process's own descendants that are connected to it: the Python workers of its fit."""
    me = psutil.Process()
    ours = {connection.laddr for connection in me.net_connections("tcp")}
    return [
        child
        for child in me.children(recursive=True)
        if "pyspark.daemon" in child.cmdline()
        and any(connection.raddr in ours for connection in child.net_connections("tcp"))
    ]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()
