"""A meeting point for workers that cannot call the driver, in a process of its own on an executor.

It has to outlive the short task that starts it, since the workers learn its address from that
task's result. Once all workers have joined, it passes one line from the first to the others, which
tells them where to go on. It ends when it has answered every worker, or when none has called
within its `lifetime`.
"""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import closing, suppress

import numpy as np

from spark_hist_boost.collective.channel import Channel
from spark_hist_boost.collective.message import Message, as_text, from_text
from spark_hist_boost.collective.roles import StateLost, TooFewTasks
from spark_hist_boost.collective.tls import Credentials
from spark_hist_boost.collective.tracker import (
    NetworkSettings,
    Tracker,
    TrackerAddress,
)

_LINE, _JOINED = "line", "joined"


def lifetime(settings: NetworkSettings) -> float:
    """Return the seconds for which the process waits for its first call."""
    return 4 * settings.next_join_seconds


def start(settings: NetworkSettings, workers: int, credentials: Credentials) -> TrackerAddress:
    """Start the process on this host, and return its address. Raise OSError if it cannot listen."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipes: dict = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-m", __name__], env=variables, **pipes)
    threading.Thread(target=process.wait, daemon=True).start()
    assert process.stdin is not None
    assert process.stdout is not None
    with process.stdin, process.stdout:  # Unlike arguments, a pipe hides the token from others.
        pickle.dump((settings, workers, credentials), process.stdin)
        process.stdin.flush()
        port = process.stdout.readline().decode().strip()
    if not port.isdecimal():
        raise OSError(f"cannot listen on {settings.host}: {port}")
    return TrackerAddress(settings.host, int(port), settings.timeout, credentials)


def meet(channel: Channel, workers: int, line: str) -> str:
    """Wait for all workers, and return the first one's line. The others' lines are not used."""
    with suppress(OSError):
        channel.send({_LINE: as_text(line)})
        if _JOINED in (reply := channel.receive()):
            raise TooFewTasks(int(reply[_JOINED]), workers)
        if reply[_LINE].size:
            return from_text(reply[_LINE])
    raise StateLost("a worker was lost while they met")


def _serve(tracker: Tracker, settings: NetworkSettings) -> None:
    joined, answered, reply = dict[int, Channel](), set[int](), Message()

    def answer() -> None:
        for rank in sorted(joined.keys() - answered):
            answered.add(rank)
            with closing(joined[rank]) as channel, suppress(OSError):
                message = channel.receive()
                reply.update({} if reply else message)
                channel.send(reply)

    if not tracker.admit(joined, lifetime(settings), settings.next_join_seconds):
        reply[_JOINED] = np.array(len(joined))
    if joined:  # A task that starts too late is told so, or it would suspect a firewall.
        tracker.admit(joined, settings.timeout, settings.timeout, answer)
        answer()


def _main() -> None:
    settings, workers, credentials = pickle.load(sys.stdin.buffer)
    try:
        tracker = Tracker(settings, range(workers), credentials)
    except OSError as error:
        return print(error)
    with closing(tracker):
        print(tracker.address.port, flush=True)
        _serve(tracker, settings)


if __name__ == "__main__":
    _main()
