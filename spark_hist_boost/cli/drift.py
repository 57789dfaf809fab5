"""The predict job's account of a drift check: a table of what stands out, and warnings."""

import pandas as pd

from spark_hist_boost.cli.data_checks import warn_of_time
from spark_hist_boost.cli.job import say, warn
from spark_hist_boost.serving.schema import TIMES, InputSchema

_HEADINGS = {
    "missing": "missing",
    "trainingMissing": "in training",
    "unknown": "unknown",
    "trainingUnknown": "in training",
    "outOfRange": "out of range",
}
_MAX_SHOWN = 20
_NOTABLE_RISE = 0.05  # A share that has risen by less gets no warning.


def print_check(table: pd.DataFrame, schema: InputSchema) -> None:
    """Print the features whose shares have risen most, and warn of large rises."""
    rises = pd.DataFrame(
        {
            "missing": table["missing"] - table["trainingMissing"],
            "unknown": table["unknown"] - table["trainingUnknown"].fillna(0),
            "outOfRange": table["outOfRange"],
        }
    )
    has_any = (table[list(rises)] > 0).any(axis=1)
    order = rises[has_any].max(axis=1).sort_values(ascending=False, kind="stable").index
    shown = table.loc[order[:_MAX_SHOWN]]
    counts = f"{len(order):,} of {len(table):,} features"
    say(f"Check: missing, unknown or out-of-range values in {counts}")
    if len(shown):
        shares = shown.set_index("featureName").rename_axis(None)[list(_HEADINGS)]
        headings = list(_HEADINGS.values())
        say(shares.to_string(header=headings, na_rep="?", float_format="{:.1%}".format))
    for row, rise in zip(shown.itertuples(), rises.loc[shown.index].itertuples(), strict=True):
        name = row.featureName
        if rise.missing > _NOTABLE_RISE:
            warn(f"{name!r} is missing in {_beside(row.missing, row.trainingMissing)}")
        if rise.unknown > _NOTABLE_RISE:
            rows = _beside(row.unknown, row.trainingUnknown)
            warn(f"{name!r} has a category that the model does not know in {rows}")
        if pd.isna(row.trainingMin):
            continue
        if schema.kind_of(row.feature) in TIMES:
            warn_of_time(name, row.trainingMin, row.trainingMax, row.outOfRange, "rows")
        elif rise.outOfRange > _NOTABLE_RISE:
            ends = f"{row.trainingMin:.6g} to {row.trainingMax:.6g}"
            warn(f"{name!r} lies outside the training range ({ends}) in {_beside(row.outOfRange)}")


def _beside(share: float, in_training: float | None = None) -> str:
    earlier = "" if pd.isna(in_training) else f", against {in_training:.0%} in training"
    return f"{share:.0%} of the rows{earlier}"
