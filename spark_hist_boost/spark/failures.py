"""Spark's long exceptions, reduced to the line that names the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.interrupts import noting_interrupts
from spark_hist_boost.spark.compat import is_stopped

SPARK_ERRORS = (Py4JError, PySparkException)

_CANCELLED = re.compile(r"Job \d+ cancelled.*|OPERATION_CANCELED")
_OUR_OWN = re.compile(r"spark_hist_boost\.errors\.FitError: (.*)")
_LOST = re.compile(
    r"Python worker (exited unexpectedly|failed to connect)|ExecutorLostFailure|FetchFailed"
    r"|Connection reset|Broken pipe|java.io.EOFException|ClosedChannelException"
    r"|No space left on device"
)
# Tasks wrap the cause in several layers; its class or Spark's error condition is in the text.
_CAUSED_BY_INPUT = re.compile(
    r"AnalysisException|ParseException|IllegalArgumentException|NumberFormatException"
    r"|ArithmeticException|DateTimeException|ArrayIndexOutOfBoundsException|FAILED_READ_FILE"
    r"|UnsupportedFileSystemException|ParentNotDirectoryException|FileAlreadyExistsException"
    r"|AccessControlException|InputError|Encountered error while reading file"
    r"|CANNOT_READ_FILE_FOOTER|MALFORMED_RECORD|Unexpected end of input stream"
)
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


def _last_word(error: BaseException) -> FitError | None:
    """Why the fit must not go on: the user cancelled it, or a task of ours said so."""
    if found := _CANCELLED.search(str(error)):
        return FitError(f"The fit was cancelled: {found[0].strip()}.")
    found = _OUR_OWN.search(str(error))
    return FitError(found[1]) if found else None


def is_loss(error: BaseException) -> bool:
    """Whether a job failed for a lost process or file, so that it is worth another try."""
    return bool(_LOST.search(str(error))) and not _last_word(error)


def as_loss(error: BaseException) -> FitError | StateLost:
    """What a round's failed job means."""
    return _last_word(error) or StateLost(cause_of(error))


@contextmanager
def short_errors(rows: DataFrame) -> Iterator[None]:
    try:
        with noting_interrupts():
            yield
    except AttributeError:
        if is_stopped(rows.sparkSession):  # this is how PySpark then fails
            raise FitError("Spark was stopped during the fit.") from None
        raise
    except SPARK_ERRORS as error:
        raise _last_word(error) or FitError(f"Spark failed: {cause_of(error)}") from None


@contextmanager
def blaming_input(context: str) -> Iterator[None]:
    """Turns Spark's complaints about input into an InputError: `context`, then the root cause."""
    try:
        yield
    except SPARK_ERRORS as error:
        if not _CAUSED_BY_INPUT.search(f"{type(error).__name__}: {error}"):
            raise
        reason = re.sub(r"^[\w.$]+: +| SQLSTATE.*", "", cause_of(error))
        raise InputError(f"{context}: {reason}") from error
