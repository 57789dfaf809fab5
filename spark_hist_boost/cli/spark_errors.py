"""Telling the failures that a user's file or SQL causes from those of Spark itself."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from spark_hist_boost.cluster.failures import SPARK_ERRORS, cause_of
from spark_hist_boost.errors import InputError

# Tasks wrap the cause in several layers; its class or Spark's error condition is in the text.
_CAUSED_BY_INPUT = re.compile(
    r"AnalysisException|ParseException|IllegalArgumentException|NumberFormatException"
    r"|ArithmeticException|DateTimeException|ArrayIndexOutOfBoundsException|FAILED_READ_FILE"
    r"|UnsupportedFileSystemException|ParentNotDirectoryException|FileAlreadyExistsException"
    r"|AccessControlException|InputError"
)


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
