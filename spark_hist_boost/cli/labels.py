"""What is to be predicted, and the task that its values imply.

A label is a column or a SQL expression. Several of them, or one array, are the *targets* of one
fit. Under survival the label is a time, and an *event* says whether that time ended in one.
"""

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_hist_boost.cli import columns
from spark_hist_boost.cli.columns import Kind, column, listing
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.links import vector_metadata
from spark_hist_boost.spark.failures import blaming_input

# Whole labels with a number of values between these two could as well be counts or grades.
_MAX_OBVIOUS_CLASSES, _MAX_PLAUSIBLE_CLASSES = 10, 50


@dataclass(frozen=True)
class Label:
    """What is to be predicted. Several targets are an array of doubles, of the kind VECTOR."""

    name: str  # the column that holds it in training
    value: Column  # It is null where the label, any target or the event is missing.
    kind: Kind
    sources: list[str]  # the file's columns that it reads, and then those that the event reads
    targets: list[str] = field(default_factory=list)  # the names of the array's slots, if any
    event: "Label | None" = None

    @property
    def names(self) -> list[str]:
        return [self.name, self.event.name] if self.event else [self.name]

    @property
    def columns(self) -> list[Column]:
        """The label and any event, under their `names`. A model keeps the names of its targets."""
        metadata = vector_metadata(len(self.targets), self.targets) if self.targets else {}
        label = self.value.alias(self.name, metadata=metadata)
        return [label, *self.event.columns] if self.event else [label]


@dataclass(frozen=True)
class Task:
    """Classification, regression, ranking or survival."""

    name: str
    first_labels: list[Any]  # the distinct labels in order, up to _MAX_PLAUSIBLE_CLASSES + 1
    targets: list[str] = field(default_factory=list)  # their names, or else their indices

    @property
    def is_classification(self) -> bool:
        """Whether each row has one of some classes. Several 0/1 labels are not that."""
        return self.name == "classification" and not self.targets

    @property
    def is_binary(self) -> bool:
        return self.name == "classification" and len(self.first_labels) == 2

    @property
    def kind(self) -> str:
        """The name, but "binary" or "multiclass" for classification."""
        if self.name != "classification":
            return self.name
        return "binary" if self.is_binary else "multiclass"

    def __str__(self) -> str:
        if self.targets:
            what = "targets" if self.name == "regression" else "labels that are each 0 or 1"
            return f"{self.name} of {len(self.targets)} {what}: {listing(self.targets)}"
        if not self.is_classification:
            return self.name
        if len(self.first_labels) > _MAX_PLAUSIBLE_CLASSES:
            return f"classification into more than {_MAX_PLAUSIBLE_CLASSES} classes"
        return f"{self.kind} classification into {listing(self.first_labels)}"


def label_sources(spark: SparkSession, text: str, names: list[str]) -> list[str]:
    """Return the columns that the text of --label reads, as `columns_read` does."""
    parts = _parts(text, names)
    return [name for part in parts for name in columns.columns_read(spark, part, names, "--label")]


def resolve_label(table: Table, text: str | None, event: str | None = None) -> Label:
    """Turn the texts of --label and --event into columns."""
    parts = _parts(text or "label", table.rows.columns)
    label = _resolve(table, parts[0], "--label") if len(parts) == 1 else _targets(table, parts)
    if not event:
        return label
    if label.kind is not Kind.NUMBER:
        raise InputError(f"survival needs one time as its label, not {label.kind.value}")
    seen = _flag_or_number(table, event, "--event")
    if seen.name == label.name:
        raise InputError(f"{label.name!r} cannot be both the time and the event")
    return replace(
        label,
        value=F.when(seen.value.isNotNull(), label.value),
        sources=list(dict.fromkeys(label.sources + seen.sources)),
        event=replace(seen, value=seen.value.cast("double")),
    )


def _parts(text: str, names: list[str]) -> list[str]:
    parts = columns.split_expressions(text, names)
    if not all(parts):
        raise InputError(f"--label {text!r} has a comma too many")
    if len({part.lower() for part in parts}) < len(parts):
        raise InputError(f"--label {text!r} has a target more than once")
    return parts


def _resolve(table: Table, text: str, flag: str) -> Label:
    """Turn one name or expression into a column of numbers, booleans, text or arrays."""
    rows, names = table.rows, table.rows.columns
    value = columns.expression(text, names)
    sources = columns.columns_read(rows.sparkSession, text, names, flag)
    if not sources:
        raise InputError(f"{flag} {text!r} reads no column. {columns.hint(text, names)}")
    with blaming_input(f"cannot use {flag} {text!r}"):
        (described,) = rows.select(value).schema
    are_flags = isinstance(getattr(described.dataType, "elementType", None), T.BooleanType)
    kind = Kind.VECTOR if are_flags else columns.kind_of(described.dataType)
    if kind not in (Kind.NUMBER, Kind.BOOLEAN, Kind.TEXT, Kind.VECTOR):
        raise InputError(f"{flag} {text!r} holds {kind.value}, not numbers, booleans or text")
    # To SQL, NaN is a very large number: `delay > 15` would label such rows true.
    gaps = [F.isnan(column(name)) for name in sources if table.kinds[name] is Kind.NUMBER]
    if kind is Kind.NUMBER:
        gaps.append(F.isnan(value))
    elif kind is Kind.VECTOR:
        value = columns.as_array(value, rows)
        gaps.append(F.exists(value, lambda target: target.isNull() | F.isnan(target)))
    value = F.when(~reduce(or_, gaps, F.lit(False)), value)
    is_column = text.lower() == sources[0].lower()
    name = sources[0] if is_column else columns.unused_name(flag.lstrip("-"), names)
    return Label(name, value, kind, sources, _slot_names(described) if kind is Kind.VECTOR else [])


def _slot_names(vector: T.StructField) -> list[str]:
    """Return the names in a vector's metadata, if it has one for each slot."""
    described = vector.metadata.get("ml_attr", {})
    slots = (slot for group in described.get("attrs", {}).values() for slot in group)
    names = {slot["idx"]: slot["name"] for slot in slots if "name" in slot}
    return [names[idx] for idx in sorted(names)] if len(names) == described.get("num_attrs") else []


def _flag_or_number(table: Table, text: str, flag: str) -> Label:
    part = _resolve(table, text, flag)
    if part.kind not in (Kind.NUMBER, Kind.BOOLEAN):
        remedy = f"A condition will do, such as \"{text} = 'yes'\""
        problem = f"holds {part.kind.value}, not numbers or booleans. {remedy}"
        raise InputError(f"in {flag}, {text!r} {table.type_problems.get(part.name, problem)}")
    return part


def _targets(table: Table, texts: list[str]) -> Label:
    """Join several names or expressions in an array."""
    parts = [_flag_or_number(table, text, "--label") for text in texts]
    values = F.array(*(part.value.cast("double") for part in parts))
    return Label(
        name=columns.unused_name("label", table.rows.columns),
        value=F.when(F.forall(values, lambda target: target.isNotNull()), values),
        kind=Kind.VECTOR,
        sources=list(dict.fromkeys(name for part in parts for name in part.sources)),
        targets=[p.name if p.name in p.sources else t for p, t in zip(parts, texts, strict=True)],
    )


def choose_task(rows: DataFrame, label: Label, wanted: str | None) -> Task:
    """Check the task that the user wants against the labelled `rows`, or infer one from them."""
    if label.kind is Kind.VECTOR:
        return _task_of_targets(rows, label, wanted)
    values = _first_values(rows, column(label.name))
    if len(values) == 1:
        raise InputError(f"every row has the label {values[0]!r}, so there is nothing to learn")
    if label.event:
        _check_survival(values[0], _first_values(rows, column(label.event.name)), label.event)
        return Task("survival", values)
    if wanted in ("regression", "ranking") and label.kind is not Kind.NUMBER:
        raise InputError(f"{wanted} needs numbers, but the label holds {label.kind.value}")
    if not wanted and label.kind is Kind.TEXT and len({v.lower() for v in values}) < len(values):
        raise InputError(
            f"some of the labels {listing(values)} differ only in letter case. To merge them, pass "
            f'--label "lower({label.sources[0]})"; to keep them apart, --task classification'
        )
    return Task(wanted or infer_task_name(values, label.kind), values)


def _first_values(rows: DataFrame, value: Column) -> list[Any]:
    distinct = rows.select(value.alias("value")).distinct()
    return [row.value for row in distinct.orderBy("value").head(_MAX_PLAUSIBLE_CLASSES + 1)]


def _check_survival(earliest: float, events: list[float], event: Label) -> None:
    if earliest < 0:
        raise InputError(f"the label is a time, and cannot be negative, but a row has {earliest:g}")
    if others := [value for value in events if value not in (0, 1)]:
        raise InputError(
            f"the event must be 1 where it was seen and else 0, but a row has {others[0]:g}. "
            f'A condition will do: --event "{event.sources[0]} = {others[0]:g}"'
        )
    if events == [0]:
        raise InputError("no row has an event, so there is nothing to learn")


def _task_of_targets(rows: DataFrame, label: Label, wanted: str | None) -> Task:
    """Targets that are all 0 or 1 are labels to classify by, and any others are amounts."""
    if wanted == "ranking":
        raise InputError("ranking needs one label, not several")
    sizes = _first_values(rows, F.size(column(label.name)))
    if len(sizes) > 1 or not sizes[0]:
        raise InputError(f"each row must have the same targets, but rows have {listing(sizes)}")
    values = _first_values(rows, F.explode(column(label.name)))
    if len(values) == 1:
        raise InputError(f"every target is always {values[0]:g}, so there is nothing to learn")
    others = [value for value in values if value not in (0, 1)]
    if wanted == "classification" and others:
        raise InputError(f"several labels must each be 0 or 1, but a row has {others[0]:g}")
    name = wanted or ("regression" if others else "classification")
    return Task(name, values, label.targets or [*map(str, range(sizes[0]))])


def infer_task_name(values: list[Any], kind: Kind) -> str:
    """Infer the task from the sorted, distinct labels, or raise if they allow either."""
    if kind is not Kind.NUMBER or len(values) == 2:
        return "classification"
    if len(values) > _MAX_PLAUSIBLE_CLASSES or any(value % 1 for value in values):
        return "regression"
    counts_up = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if counts_up and len(values) <= _MAX_OBVIOUS_CLASSES:
        return "classification"
    raise InputError(
        f"the labels {listing(values)} could be classes or quantities: "
        "pass --task classification or --task regression"
    )
