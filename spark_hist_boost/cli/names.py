"""Names that users type: checking them, listing them, and handing them to Spark."""

import re
from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as F

from spark_hist_boost.data.features import nearest
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import quoted

_MOST_LISTED = 20
TIME_NAME = re.compile(
    r"(?i)(\b|_)(year|month|week|day|hour|date|time|datetime|epoch|timestamp|ts|age)s?(\b|_)"
    r"|_at$"
)


def column(name: str) -> Column:
    """The column of exactly this name, whatever dots or spaces it has."""
    return F.col(quoted(name))


def unused_name(wanted: str, taken: Sequence[str]) -> str:
    folded = {name.lower() for name in taken}  # Spark ignores case
    while wanted.lower() in folded:
        wanted += "_"
    return wanted


def listing(values: Sequence[object]) -> str:
    more = f" and {len(values) - _MOST_LISTED:,} more" if len(values) > _MOST_LISTED else ""
    return ", ".join(map(str, values[:_MOST_LISTED])) + more


def hint(name: str, known: Sequence[str]) -> str:
    return nearest(name, known).strip() or f"Found: {listing(known)}."


def require_name(name: str, known: Sequence[str], subject: str) -> None:
    if name not in known:
        raise InputError(f"{subject} {name!r}, which is unknown. {hint(name, known)}")
