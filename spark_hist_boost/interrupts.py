"""Ctrl-C must end a fit, wherever it lands.

Within a call to the JVM or a finaliser, its KeyboardInterrupt can be dropped, or replaced by an
error that looks like a lost worker. So it is also noted, and raised again.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_interrupted = ContextVar("interrupted", default=False)


def raise_if_interrupted() -> None:
    if _interrupted.get():
        raise KeyboardInterrupt


@contextmanager
def noting_interrupts() -> Iterator[None]:
    earlier = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(earlier):
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        try:
            earlier(number, frame)
        except KeyboardInterrupt:
            _interrupted.set(True)
            raise

    signal.signal(signal.SIGINT, note)
    try:
        yield
    except Exception:
        raise_if_interrupted()
        raise
    else:
        raise_if_interrupted()
    finally:
        signal.signal(signal.SIGINT, earlier)
        _interrupted.set(False)
