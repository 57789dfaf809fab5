"""Makes sure that Ctrl-C ends a fit, wherever it lands.

Within a call to the JVM or a finaliser, a KeyboardInterrupt can be dropped, or replaced by an error
that looks like a lost worker. So the interrupt is also recorded in a flag, and raised again.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_interrupted = ContextVar("interrupted", default=False)


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt if Ctrl-C was pressed within `recording_interrupts`."""
    if _interrupted.get():
        raise KeyboardInterrupt


@contextmanager
def recording_interrupts() -> Iterator[None]:
    """Record Ctrl-C within the block, and raise it at the end even if the block swallowed it."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def handler(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            _interrupted.set(True)
            raise

    signal.signal(signal.SIGINT, handler)
    try:
        yield
    except Exception:
        raise_if_interrupted()
        raise
    else:
        raise_if_interrupted()
    finally:
        signal.signal(signal.SIGINT, previous)
        _interrupted.set(False)
