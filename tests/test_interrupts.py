import signal
from contextlib import suppress

import pytest

from spark_hist_boost.interrupts import raise_if_interrupted, recording_interrupts
from tests.local import fit, sample
from tests.spark.faults import after_iteration


@pytest.fixture(autouse=True)
def pythons_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    raise_if_interrupted()


def lose_an_interrupt():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_dropped_interrupt_still_ends_the_fit():
    with (
        pytest.raises(KeyboardInterrupt),
        recording_interrupts(),
        after_iteration(3, lambda: pytest.fail("the fit went on")),
        after_iteration(1, lose_an_interrupt),
    ):
        fit(*sample(100), max_iter=5)


def test_an_error_in_its_wake_is_the_interrupt():
    def fail():
        lose_an_interrupt()
        raise OSError

    with pytest.raises(KeyboardInterrupt), recording_interrupts():
        fail()
