"""Which columns the model learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spark_hist_boost.cli.console import say
from spark_hist_boost.cli.expressions import columns_read
from spark_hist_boost.cli.io.table import Kind, Table
from spark_hist_boost.cli.labels import Label
from spark_hist_boost.cli.names import listing
from spark_hist_boost.cli.options import TrainOptions
from spark_hist_boost.errors import InputError

_PLAIN = (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT, Kind.TIME)


@dataclass(frozen=True)
class Features:
    columns: list[str]
    is_vector: bool  # then there is one column
    left_out: dict[str, str] = field(default_factory=dict)  # why, for each other column

    @property
    def params(self) -> dict[str, Any]:
        if self.is_vector:
            return {"featuresCol": self.columns[0]}
        return {"featuresCols": self.columns}


def choose_features(table: Table, label: Label, options: TrainOptions) -> Features:
    """As far as names and types tell. `identifiers.py` then looks at the values."""
    kinds, reasons = table.kinds, _reasons_to_leave_out(table, label, options)
    candidates = {name: kind for name, kind in kinds.items() if name not in reasons}
    features = _named_features(candidates, options.set) or _usable_features(candidates)
    for name in candidates.keys() - features.columns:
        usable = kinds[name] in _PLAIN
        reasons[name] = "not among the chosen features" if usable else f"holds {kinds[name].value}"
    return replace(features, left_out=reasons)


def _reasons_to_leave_out(table: Table, label: Label, options: TrainOptions) -> dict[str, str]:
    reasons = dict.fromkeys(options.drop, "dropped")
    reasons |= {name: f"the {role}" for role, name in options.side_columns.items()}
    if text := options.validation_condition:
        read = columns_read(table.rows.sparkSession, text, table.rows.columns, "the validation")
        reasons |= dict.fromkeys(read, "marks the validation rows")
    return reasons | dict.fromkeys(label.sources, "read by the label")


def _named_features(candidates: dict[str, Kind], params: dict[str, Any]) -> Features | None:
    if "featuresCols" in params:
        features = Features(list(params["featuresCols"]), is_vector=False)
    elif "featuresCol" in params:
        features = Features([params["featuresCol"]], is_vector=True)
    else:
        return None
    for name in features.columns:
        if name not in candidates:
            raise InputError(
                f"{name!r} cannot be a feature: the columns that can are {listing([*candidates])}"
            )
    return features


def _usable_features(candidates: dict[str, Kind]) -> Features:
    plain = [name for name, kind in candidates.items() if kind in _PLAIN]
    vectors = [name for name, kind in candidates.items() if kind is Kind.VECTOR]
    if "features" in vectors:  # Spark ML's name for the assembled features
        return Features(["features"], is_vector=True)
    if len(vectors) == 1 and not plain:
        return Features(vectors, is_vector=True)
    return Features(plain, is_vector=False)


def account_for_columns(table: Table, features: Features) -> None:
    """Prints what becomes of every column, and refuses a run that has no feature."""
    kinds, reasons = table.kinds, features.left_out
    for kind in Kind:
        _say_group(f"Features, {kind.value}", [n for n in features.columns if kinds[n] is kind])
    for reason in dict.fromkeys(reasons[name] for name in kinds if name in reasons):
        _say_group(f"Left out, {reason}", [name for name in kinds if reasons.get(name) == reason])
    if not features.columns:
        raise InputError("no column is left to learn from")


def _say_group(title: str, names: Sequence[str]) -> None:
    if names:
        say(f"{title}: {listing(names)}")
