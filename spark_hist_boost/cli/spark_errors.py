"""Telling the failures that a user's file or SQL causes from those of Spark itself."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors.exceptions.captured import CapturedException

from spark_hist_boost.errors import InputError

# Tasks wrap the cause in several layers; its class or Spark's error condition is in the text.
_CAUSED_BY_INPUT = re.compile(
    r"AnalysisException|ParseException|IllegalArgumentException|NumberFormatException"
    r"|ArithmeticException|DateTimeException|ArrayIndexOutOfBoundsException|FAILED_READ_FILE"
    r"|UnsupportedFileSystemException|ParentNotDirectoryException|FileAlreadyExistsException"
    r"|AccessControlException"
)
_LONGEST_REASON = 400


@contextmanager
def blaming_input(context: str) -> Iterator[None]:
    """Turns Spark's complaints about input into an InputError: `context`, then the root cause."""
    try:
        yield
    except (CapturedException, Py4JJavaError) as error:
        causes = _causes(error)
        if not any(_CAUSED_BY_INPUT.search(cause) for cause in causes):
            raise
        reason = re.sub(r"^[\w.$]+: +| SQLSTATE.*", "", causes[-1])
        raise InputError(f"{context}: {reason[:_LONGEST_REASON]}") from error


def _causes(error: CapturedException | Py4JJavaError) -> list[str]:
    """A line for each exception in the JVM's chain, the root cause last."""
    cause = error.java_exception if isinstance(error, Py4JJavaError) else error._origin
    lines = []
    while cause is not None:
        lines.append(" ".join(cause.toString().strip().splitlines()[:3]))
        cause = cause.getCause()
    return lines
