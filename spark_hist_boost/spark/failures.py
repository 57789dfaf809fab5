"""Spark's long exceptions, reduced to the line that names the cause.

Tasks wrap a cause in several layers, and only its text survives them. So patterns tell the kinds
apart: a cancellation, an error of ours, a lost process or file, and bad input.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from spark_hist_boost.collective.callback import is_from_callback
from spark_hist_boost.collective.roles import StateLost
from spark_hist_boost.errors import FitError, InputError
from spark_hist_boost.interrupts import recording_interrupts
from spark_hist_boost.spark.compat import is_stopped
from spark_hist_boost.spark.memory_cap import MemoryCap, shows_lack_of_memory

SPARK_ERRORS = (Py4JError, PySparkException)

_CANCELLED = re.compile(r"Job \d+ cancelled.*|OPERATION_CANCELED")
_OUR_OWN = re.compile(r"spark_hist_boost\.errors\.FitError: (.*)")
_LOST = re.compile(
    r"Python worker (exited unexpectedly|failed to connect)|ExecutorLostFailure|FetchFailed"
    r"|Connection reset|Broken pipe|java.io.EOFException|ClosedChannelException"
    r"|No space left on device"
)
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
    """Return the innermost error, which is the last one named in Java's traces and Python's."""
    text = str(error).strip()
    named = [line for line in _NAMED_ERROR.findall(text) if "PythonException" not in line]
    first_line = text.partition("\n")[0] or repr(error)
    cause = (named[-1] if named else first_line)[:_LONGEST_CAUSE]
    if "No module named" in text:
        cause += ". Set PYSPARK_PYTHON to a Python that has spark-hist-boost installed"
    return cause


def is_loss(error: BaseException) -> bool:
    """Return whether a job failed for a lost process or file, so that it is worth another try."""
    return bool(_LOST.search(str(error))) and not _fatal_error(error)


def as_loss(error: BaseException) -> FitError | StateLost:
    """Return the exception to raise for a round whose job has failed."""
    return _fatal_error(error) or StateLost(cause_of(error))


@contextmanager
def short_errors(rows: DataFrame) -> Iterator[None]:
    """Turn any failure of Spark during a fit on these rows into a one-line FitError."""
    try:
        with recording_interrupts(), _blaming_memory_cap(rows):
            yield
    except AttributeError:
        if is_stopped(rows.sparkSession):  # This is how PySpark then fails.
            raise FitError("Spark was stopped during the fit.") from None
        raise
    except SPARK_ERRORS as error:
        if is_from_callback(error):
            raise
        raise _fatal_error(error) or FitError(f"Spark failed: {cause_of(error)}") from None


@contextmanager
def blaming_input(context: str) -> Iterator[None]:
    """Turn Spark's complaints about input into an InputError: `context`, then the root cause."""
    try:
        yield
    except SPARK_ERRORS as error:
        if not _CAUSED_BY_INPUT.search(f"{type(error).__name__}: {error}"):
            raise
        reason = re.sub(r"^[\w.$]+: +| SQLSTATE.*", "", cause_of(error))
        raise InputError(f"{context}: {reason}") from error


@contextmanager
def _blaming_memory_cap(rows: DataFrame) -> Iterator[None]:
    """Name the workers' memory cap, if there is one and the failure looks like its doing."""
    try:
        yield
    except (FitError, *SPARK_ERRORS) as error:
        if shows_lack_of_memory(str(error)) and not is_from_callback(error):
            with suppress(*SPARK_ERRORS):  # Some Connect servers refuse to tell their settings.
                if cap := MemoryCap.of(rows.sparkSession.conf.get):
                    raise FitError(f"{cap.advice} The failure was: {cause_of(error)}") from None
        raise


def _fatal_error(error: BaseException) -> FitError | None:
    """Return why the fit must end, if the user cancelled it or a task of ours raised FitError."""
    if found := _CANCELLED.search(str(error)):
        return FitError(f"The fit was cancelled: {found[0].strip()}.")
    found = _OUR_OWN.search(str(error))
    return FitError(found[1]) if found else None
