"""All that a fit reads from a DataFrame: its features, its labels, and the columns beside them.

They are validated on the driver, and selected in the form that `data/rows.py` reads.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import Column, DataFrame, types

from spark_hist_boost.data.derived import Calendar
from spark_hist_boost.data.features import PLAIN, SlotNames, nearest
from spark_hist_boost.data.labels import MAX_CLASSES, Label, class_list
from spark_hist_boost.data.rows import CENSOR, GROUP, LABEL, OFFSET, VALIDATION, WEIGHT, read_rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, ResolvedColumn, find_column
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.schema import (
    TIMES,
    InputColumn,
    Inputs,
    InputSchema,
    Kind,
)

_OPTIONAL_ROLES = (WEIGHT, OFFSET, GROUP, VALIDATION)  # in the order of `Schema`'s fields
INPUT_PARAMS = [  # the params that `TrainingInput` depends on
    *("featuresCol", "featuresCols", "categoricalFeatures"),
    *(f"{role}Col" for role in (LABEL, CENSOR, *_OPTIONAL_ROLES)),
]


@dataclass(frozen=True)
class TrainingInput:
    """The columns that a fit reads, and what their types and metadata say about them."""

    frame: DataFrame  # only those columns, under the names of `data/rows.py`
    read: Callable  # from a partition of `frame`, as Arrow batches, to chunks of rows
    schema: Schema
    label: ResolvedColumn
    inputs: Inputs
    time_zone: str

    @classmethod
    def of(
        cls,
        dataset: DataFrame,
        params: ColumnParams,
        *,
        text_labels: bool,
        vector_labels: bool = False,
    ) -> "TrainingInput":
        """Validate and select the columns that `params` name. Labels may always be numbers."""
        if dataset.isStreaming:
            raise InputError("A streaming DataFrame can be scored, but not trained on.")
        features = FeatureColumns.of(dataset, params)
        inputs = features.with_widths(dataset)
        layout = SlotNames((), [column.width or PLAIN for column in inputs.columns])
        if len(layout) >= 2**31:
            raise InputError(f"featuresCols has {len(layout):,} slots, and the most is 2^31 - 1.")
        label = find_column(dataset, params, "labelCol")
        _refuse_as_feature(dataset, features, label, LABEL)

        selected = features.flattened()
        targets = _targets(dataset, label) if vector_labels and label.is_vector else 0
        labels = label.vectors() if targets else label.plain("Label column", text=text_labels)
        selected.append(labels.alias(LABEL))
        if censor := params._value("censorCol"):
            _refuse_as_feature(dataset, features, find_column(dataset, params, "censorCol"), CENSOR)
            selected.append(_select_role(dataset, params, CENSOR))
        optional = {role: params._value(f"{role}Col") for role in _OPTIONAL_ROLES}
        selected += [_select_role(dataset, params, role) for role in optional if optional[role]]

        names = InputSchema.of(inputs).slot_names
        schema = Schema(inputs.title, label.field.name, *optional.values())
        schema = replace(schema, feature_names=names, censor_column=censor or "", targets=targets)
        listed = params._value("categoricalFeatures") or []
        categorical = set(slots_of(listed, schema, "categoricalFeatures"))
        for start, column in zip(layout.starts.tolist(), features.resolved, strict=False):
            categorical.update(start + slot for slot in _categorical_slots(column))
        schema = replace(schema, categorical=sorted(categorical))
        read = partial(read_rows, widths=names.widths, packs=features.packs, targets=targets)
        return cls(dataset.select(selected), read, schema, label, inputs, features.time_zone)

    @property
    def target_names(self) -> list[str]:
        """The names of a vector label's slots, if its metadata has any."""
        names = self.label.slot_names
        return names if len(set(names)) == self.schema.targets else []

    @property
    def placed(self) -> list[tuple[int, InputColumn]]:
        """The feature columns, each with its first slot."""
        columns = self.inputs.columns
        starts = SlotNames((), [column.width or PLAIN for column in columns]).starts
        return list(zip(starts.tolist(), columns, strict=False))

    def calendars(self, day_parts: Sequence[str]) -> list[Calendar]:
        """Return these parts of each date, and of each time with its hour, unless categorical."""
        return [
            Calendar(
                slot,
                tuple(day_parts) if column.kind is Kind.DATE else ("hour", *day_parts),
                self.time_zone if column.kind is Kind.TIMESTAMP else None,
            )
            for slot, column in self.placed
            if column.kind in TIMES and slot not in self.schema.categorical
        ]

    def inputs_of(self, width: int) -> Inputs:
        """Return `inputs` with the rows' `width`, which the type of `featuresCol` may not tell."""
        if not self.inputs.assembled:
            return self.inputs
        return replace(self.inputs, columns=[replace(self.inputs.columns[0], width=width)])

    def input_schema(self, width: int) -> InputSchema:
        """Return the input schema of a model that is trained on these columns."""
        return InputSchema.of(self.inputs_of(width), self.time_zone)


def slots_of(features: list[int | str], schema: Schema, param: str) -> Iterator[int]:
    """Yield the slots of features given by name or index. A dict's key may spell an index."""
    names = schema.feature_names
    for feature in features:
        if isinstance(feature, str) and (slot := names.find(feature)) is not None:
            yield slot
        elif isinstance(feature, int) or feature.isdecimal():
            yield int(feature)
        else:
            hint = nearest(feature, names.columns) if names else " The slots have no names."
            if feature in names.columns:
                hint = f" It is a vector, whose slots are '{feature}_0', '{feature}_1', ..."
            raise InputError(f"{param} has '{feature}', which is not a feature.{hint}")


def find_classes(seen: list[Label], rows: int, column: ResolvedColumn) -> Classes:
    """Return a classifier's classes: booleans, those that metadata declares, or those `seen`."""
    name, kind = column.field.name, column.field.dataType
    attribute = column.attribute if column.attribute.get("type") == "nominal" else {}
    declared = attribute.get("num_vals") or len(attribute.get("vals", ()))
    labels: list[Label] = [float(index) for index in range(max(declared, 2))]
    if isinstance(kind, types.BooleanType):
        labels = [False, True]
    elif not (2 <= declared <= MAX_CLASSES and set(seen) <= set(labels)):
        labels, attribute = class_list(seen, rows, name), {}
    label_type = "string" if column.is_text else kind.simpleString()
    return Classes(labels, [labels.index(label) for label in seen], label_type, attribute)


def _select_role(dataset: DataFrame, params: ColumnParams, role: str) -> Column:
    """Validate and select the column of events, weights, offsets, queries or validation flags."""
    found = find_column(dataset, params, f"{role}Col")
    if role == GROUP:
        return found.hashed().alias(role)
    if role != VALIDATION:
        return found.plain(f"{role.title()} column", text=False).alias(role)
    if not isinstance(found.field.dataType, types.BooleanType):
        raise found.wrong_type("Validation column", "boolean")
    return found.column.alias(role)


def _targets(dataset: DataFrame, label: ResolvedColumn) -> int:
    """Return the length of a label that is a vector. This runs a job."""
    if (targets := label.first_width(dataset)) > MAX_CLASSES:
        raise InputError(
            f"Label column '{label.field.name}' has {targets:,} targets, and the most is "
            f"{MAX_CLASSES:,}."
        )
    return targets


def _categorical_slots(found: ResolvedColumn) -> list[int]:
    """Return the categorical slots within a column. Nominal metadata need not list the values."""
    if found.is_text or found.attribute.get("type") == "nominal":
        return [0]
    return [slot["idx"] for slot in found.attribute.get("attrs", {}).get("nominal", [])]


def _refuse_as_feature(
    dataset: DataFrame, features: FeatureColumns, column: ResolvedColumn, role: str
) -> None:
    listed = [] if features.inputs.assembled else features.resolved
    if any(column.is_same(feature, dataset) for feature in listed):
        raise InputError(f"featuresCols includes the {role} column '{column.field.name}'.")
