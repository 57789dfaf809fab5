"""What a fit reads from the user's DataFrame."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import Column, DataFrame

from spark_hist_boost.data.names import PLAIN, SlotNames, nearest
from spark_hist_boost.data.rows import GROUP, LABEL, OFFSET, VALIDATION, WEIGHT, read_rows
from spark_hist_boost.data.survey import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import Found, find_column
from spark_hist_boost.ml.feature_columns import FeatureColumns, categorical_slots
from spark_hist_boost.ml.params import ColumnParams
from spark_hist_boost.serving.schema import Inputs, InputSchema

_SIDE_COLUMNS: dict[str, Callable[[Found], Column]] = {
    WEIGHT: lambda found: found.plain("Weight column", text=False),
    OFFSET: lambda found: found.plain("Offset column", text=False),
    GROUP: Found.hashed,
    VALIDATION: lambda found: found.flags("Validation column"),
}
INPUT_PARAMS = [
    *("featuresCol", "featuresCols", "categoricalFeatures"),
    *(f"{role}Col" for role in (LABEL, *_SIDE_COLUMNS)),
]


@dataclass(frozen=True)
class TrainingInput:
    frame: DataFrame  # only the columns that are read, as `data/rows.py` names them
    schema: Schema
    label: Found
    inputs: Inputs
    time_zone: str

    @classmethod
    def of(cls, dataset: DataFrame, params: ColumnParams, *, text_labels: bool) -> "TrainingInput":
        if dataset.isStreaming:
            raise InputError("A streaming DataFrame can be scored, but not trained on.")
        features = FeatureColumns.of(dataset, params)
        inputs = features.measured(dataset)
        layout = SlotNames((), [column.width or PLAIN for column in inputs.columns])
        if len(layout) >= 2**31:
            raise InputError(f"featuresCols has {len(layout):,} slots, and the most is 2^31 - 1.")
        label = find_column(dataset, params, "labelCol")
        if params._value("labelCol") in (params._value("featuresCols") or ()):
            raise InputError(f"featuresCols includes the label column '{label.field.name}'.")
        selected = features.flattened()
        selected.append(label.plain("Label column", text=text_labels).alias(LABEL))
        sides = {role: params._value(f"{role}Col") for role in _SIDE_COLUMNS}
        for role in (role for role, name in sides.items() if name):
            found = find_column(dataset, params, f"{role}Col")
            selected.append(_SIDE_COLUMNS[role](found).alias(role))
        schema = Schema(inputs.title, label.field.name, *sides.values())
        schema = replace(schema, feature_names=InputSchema.of(inputs).slot_names)
        listed = slots_of(params._value("categoricalFeatures") or [], schema, "categoricalFeatures")
        placed = zip(layout.starts.tolist(), features.found, strict=False)
        marked = (start + slot for start, found in placed for slot in categorical_slots(found))
        schema = replace(schema, categorical=sorted({*listed, *marked}))
        return cls(dataset.select(selected), schema, label, inputs, features.time_zone)

    @property
    def read(self) -> Callable:
        return partial(read_rows, widths=self.schema.feature_names.widths)

    def inputs_of(self, width: int) -> Inputs:
        """`width` is that of the rows, which the schema of `featuresCol` may not tell."""
        if not self.inputs.assembled:
            return self.inputs
        return replace(self.inputs, columns=[replace(self.inputs.columns[0], width=width)])

    def space(self, width: int) -> InputSchema:
        return InputSchema.of(self.inputs_of(width), self.time_zone)


def slots_of(features: list[int | str], schema: Schema, param: str) -> Iterator[int]:
    """A number that has become a string, as a dict's key does, is still a slot."""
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
