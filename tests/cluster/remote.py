"""A Python process on a host, which calls the functions that a test sends it.

It lives from one call to the next, and so does any Spark session in it. A function may `pause`, so
that the test can strike at a known point of a fit.
"""

import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tests.cluster.hosts import Host

_LIMIT_SECONDS = 240
_test: Connection  # On the host, this leads back to the test.


class RemotePython:
    """The test's end. Functions travel by name, and their arguments and results by pickle."""

    def __init__(self, host: Host, environment: dict[str, str]) -> None:
        self._host, (self._pipe, far) = host, Pipe()
        with far:
            code = f"from {__name__} import serve; serve({far.fileno()})"
            host.start(sys.executable, "-c", code, env=environment, pass_fds=[far.fileno()])

    def call(self, function: Callable, *arguments: Any, in_pause: Callable | None = None) -> Any:
        """Return what the function returns on the host. `in_pause` runs here when it pauses."""
        self._pipe.send((function, arguments))
        while self._pipe.poll(_LIMIT_SECONDS):
            event, value = self._pipe.recv()
            assert event != "raised", f"on {self._host.name}: {value}"
            if event == "returned":
                return value
            in_pause()
            self._pipe.send(None)
        self._pipe.close()  # A late answer must not pass for that of the next call.
        raise TimeoutError(f"{function.__name__} hangs: see {self._host.log}")


def pause() -> None:
    """Wait on the host until the test has run its `in_pause`."""
    _test.send(("paused", None))
    _test.recv()


def serve(descriptor: int) -> None:
    global _test
    _test = Connection(descriptor)
    while True:
        function, arguments = _test.recv()
        try:
            _test.send(("returned", function(*arguments)))
        except Exception:
            _test.send(("raised", traceback.format_exc()))
