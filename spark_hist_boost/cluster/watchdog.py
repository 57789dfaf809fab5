"""Kills a Python worker that freezes while it reads the user's rows.

Reading may rightly take any time, so the driver cannot give it a deadline. A second process listens
for the worker's heartbeat, and Spark then runs the task again.
"""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LISTENER = """
import os, select, signal, sys
worker = os.getppid()
while select.select([0], [], [], float(sys.argv[1]))[0]:
    if not os.read(0, 4096):
        sys.exit()
os.kill(worker, signal.SIGKILL)
"""
_BEATS_IN_A_TIMEOUT = 5


@contextmanager
def killed_if_frozen(timeout: float) -> Iterator[None]:
    command, ended = [sys.executable, "-IS", "-c", _LISTENER, str(timeout)], threading.Event()
    listener = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def beat() -> None:
        with suppress(OSError):
            while listener.stdin and not ended.wait(timeout / _BEATS_IN_A_TIMEOUT):
                listener.stdin.write(b".")

    (heart := threading.Thread(target=beat, daemon=True)).start()
    with listener:
        try:
            yield
        finally:
            ended.set()
            heart.join()
