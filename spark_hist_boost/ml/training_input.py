"""What a fit reads from the user's DataFrame."""

import difflib
import re
from dataclasses import dataclass

from pyspark.sql import DataFrame

from spark_hist_boost.data.rows import LABEL, OFFSET, WEIGHT
from spark_hist_boost.data.survey import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import FeatureColumns, Found, find_column
from spark_hist_boost.ml.feature_space import FeatureSpace
from spark_hist_boost.ml.params import ColumnParams


@dataclass(frozen=True)
class TrainingInput:
    frame: DataFrame  # only the columns that are read, as `data/rows.py` names them
    schema: Schema
    label: Found
    text_slots: list[int]

    @classmethod
    def of(cls, dataset: DataFrame, params: ColumnParams, *, text_labels: bool) -> "TrainingInput":
        if dataset.isStreaming:
            raise InputError("A streaming DataFrame can be scored, but not trained on.")
        features = FeatureColumns.of(dataset, params)
        label = find_column(dataset, params, "labelCol")
        if params._value("labelCol") in (params._value("featuresCols") or ()):
            raise InputError(f"featuresCols includes the label column '{label.field.name}'.")
        selected = [column.alias(f"f{slot}") for slot, column in enumerate(features.columns)]
        selected.append(label.plain("Label column", text=text_labels).alias(LABEL))
        extras = {WEIGHT: params._value("weightCol"), OFFSET: params._value("offsetCol")}
        for role in (role for role, name in extras.items() if name):
            found = find_column(dataset, params, f"{role}Col")
            selected.append(found.plain(f"{role.title()} column", text=False).alias(role))
        listed = [
            _slot_of(item, features.names) for item in params._value("categoricalFeatures") or ()
        ]
        categorical = sorted({*listed, *features.nominal, *features.text})
        columns = features.title, label.field.name, extras[WEIGHT], extras[OFFSET]
        schema = Schema(*columns, features.names, categorical)
        return cls(dataset.select(selected), schema, label, features.text)

    def space(self, width: int) -> FeatureSpace:
        return FeatureSpace(width, list(self.schema.feature_names), self.text_slots)


def _slot_of(feature: int | str, names: list[str]) -> int:
    if isinstance(feature, int):
        return feature
    if feature in names:
        return names.index(feature)
    if not names and re.fullmatch(r"f\d+", feature):  # as `featureNames` calls them
        return int(feature[1:])
    close = difflib.get_close_matches(feature, names, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else "" if names else " The slots have no names."
    raise InputError(f"categoricalFeatures has '{feature}', which is not a feature.{hint}")
