"""Categories that a later file writes in another letter case than the training data did."""

from collections import Counter
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.names import column


def in_trained_case(rows: DataFrame, model: Any) -> DataFrame:
    """They would otherwise count as unseen. One that could be either of two stays as it is."""
    known = {name: words for name, words in getattr(model, "textCategories", {}).items() if words}
    if not known:
        return rows
    folded = {name: _by_lower_case(words) for name, words in known.items()}
    strays = (
        F.collect_set(F.when(~cell.isin(known[name]) & F.lower(cell).isin(*folded[name]), cell))
        for name, cell in zip(known, map(column, known), strict=True)
    )
    for name, found in zip(known, rows.agg(*strays).collect()[0], strict=True):
        if pairs := [(own, folded[name][own.lower()]) for own in sorted(found)]:
            say(f"Reading {pairs[0][0]!r} in {name!r} as {pairs[0][1]!r}, and so on")
            respelt = F.create_map(*(F.lit(word) for pair in pairs for word in pair))
            rows = rows.withColumn(name, F.coalesce(respelt[column(name)], column(name)))
    return rows


def _by_lower_case(words: list[str]) -> dict[str, str]:
    counts = Counter(word.lower() for word in words)
    return {word.lower(): word for word in words if counts[word.lower()] == 1}
