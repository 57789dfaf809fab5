"""Spark's long exceptions, reduced to the line that names the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from spark_hist_boost.errors import FitError
from spark_hist_boost.rounds.roles import StateLost

SPARK_ERRORS = (Py4JError, PySparkException)

_CANCELLED = re.compile(r"Job \d+ cancelled.*")
_NAMED_ERROR = re.compile(r"^(?:Caused by: |: )?([\w.$]*(?:Error|Exception)\b.*)", re.MULTILINE)
_LONGEST_CAUSE = 500


def cause_of(error: BaseException) -> str:
    """The last error that the text names is the innermost, in Java's traces and in Python's."""
    text = str(error).strip()
    named = [line for line in _NAMED_ERROR.findall(text) if "PythonException" not in line]
    cause = (named or text.splitlines() or [repr(error)])[-1 if named else 0][:_LONGEST_CAUSE]
    if "No module named" in text:
        cause += ". Set PYSPARK_PYTHON to a Python that has spark-hist-boost installed"
    return cause


def _cancellation(error: BaseException) -> FitError | None:
    found = _CANCELLED.search(str(error))
    return FitError(f"The fit was cancelled: {found[0].strip()}.") if found else None


def as_loss(error: BaseException) -> FitError | StateLost:
    """What a round's failed job means. A job that the user cancelled is never tried again."""
    return _cancellation(error) or StateLost(cause_of(error))


@contextmanager
def short_errors(rows: DataFrame) -> Iterator[None]:
    context = rows.sparkSession.sparkContext
    try:
        yield
    except AttributeError:
        if context._jsc is None:  # which is how PySpark fails once it is stopped
            raise FitError("Spark was stopped during the fit.") from None
        raise
    except SPARK_ERRORS as error:
        raise _cancellation(error) or FitError(f"Spark failed: {cause_of(error)}") from None
