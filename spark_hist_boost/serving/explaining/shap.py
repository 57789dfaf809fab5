"""A model's SHAP values as an `Explanation`, which the plots of the library `shap` take."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_hist_boost.data.features import Features, to_floats
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.explaining.dependence import output_names
from spark_hist_boost.serving.explaining.inputs import MOST_LISTED, InputFeatures
from spark_hist_boost.serving.explaining.linear import LinearTerms
from spark_hist_boost.serving.linear_model import LinearModel
from spark_hist_boost.serving.links import Params
from spark_hist_boost.serving.local import read_offsets
from spark_hist_boost.serving.models import Model
from spark_hist_boost.serving.schema import TIMES, Kind

_MISSING = "(missing)"  # The plots sort a column's strings, and cannot sort None among them.


def to_shap(model: Model, params: Params, frame: Any) -> Any:
    """Return the `shap.Explanation` that `toShap` documents."""
    try:
        import shap
    except ImportError as error:
        raise ImportError("toShap needs shap: pip install 'spark-hist-boost[shap]'.") from error
    scorer = model.scorer({**params, "contributionCol": "contribution"})
    rows = scorer.local_reader.normalized(frame)
    features = scorer.local_reader.read_rows(rows)
    if not len(features):
        raise InputError("toShap needs at least one row.")
    if isinstance(model, LinearModel):
        used, values = _linear_contributions(model, features)
    else:
        found = scorer.explanations["contribution"](features)
        used = found.slots[found.slots < model.schema.width]
        values = found.values.reshape(len(features), -1, len(used) + 1)
    names = output_names(model.link)
    if isinstance(model.link, Classes) and model.link.share(model.outputs):
        names = []
    elif isinstance(model.link, Classes):
        values, names = values[:, model.link.trained], [names[i] for i in model.link.trained]
    slots = np.arange(model.schema.width) if model.schema.width <= MOST_LISTED else used
    contributions, bases = np.zeros((len(features), len(slots), values.shape[1])), values[:, :, -1]
    contributions[:, slots.searchsorted(used)] = values[:, :, :-1].transpose(0, 2, 1)
    if name := scorer.offset_column:
        if not np.isfinite(offsets := to_floats(read_offsets(rows, name))).all():
            raise InputError(f"Offset column '{name}' is null, NaN or infinite in some rows.")
        bases = bases + offsets[:, None]
    inputs = InputFeatures(model.reader)
    data, display = _raw_values(inputs, features, slots)
    return shap.Explanation(
        contributions if names else contributions[:, :, 0],
        base_values=bases if names else bases[:, 0],
        data=data,
        display_data=display,
        feature_names=list(map(inputs.slot_name, slots.tolist())),
        output_names=names or None,
    )


def _linear_contributions(model: LinearModel, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots in use, and (rows, blocks, those slots + 1) with the bias last."""
    linear = LinearTerms.of(model, lambda slots: slots)
    slots, rows, amounts = linear.terms(features)
    values = np.zeros((len(features), model.outputs, len(linear.used) + 1))
    np.add.at(values, (rows, slice(None), slots), amounts.T)
    means = values.mean(axis=0)
    values -= means
    values[:, :, -1] = model.coefficients.intercepts + means.sum(axis=1)
    return linear.used, model.link.in_blocks(values)


def _raw_values(
    inputs: InputFeatures, features: Features, slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values that are plotted, and any others that label them.

    The plots take only numbers and strings, so a time is plotted as seconds and labelled as text.
    """
    schema, data = inputs.reader.schema, features.numbers.columns(slots, 0, len(features))
    kinds = {slot: schema.kind_of(slot) for slot in schema.typed_slots}
    timed = [slot for slot, kind in kinds.items() if kind in (*TIMES, Kind.INTERVAL)]
    worded = [*schema.text_slots, *schema.nominal]

    def with_text(values: np.ndarray, chosen: list[int]) -> np.ndarray:
        places = np.flatnonzero(np.isin(slots, chosen))
        values = values.astype(object) if len(places) else values
        for place, slot in zip(places, slots[places].tolist(), strict=True):
            values[:, place] = _as_text(inputs, slot, features.categories(slot))
        return values

    data = with_text(data, worded)
    return data, with_text(data, timed) if timed else None


def _as_text(inputs: InputFeatures, slot: int, values: pa.Array) -> pd.Series:
    shown = inputs.shown(slot, values)
    return shown.astype(str).where(shown.notna(), _MISSING)
