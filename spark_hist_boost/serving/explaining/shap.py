"""A model's SHAP values as an `Explanation`, which the plots of the library `shap` take."""

from typing import Any

import numpy as np

from spark_hist_boost.data.features import Features
from spark_hist_boost.data.zones import DAY
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.classes import Classes
from spark_hist_boost.serving.explaining.dependence import output_names
from spark_hist_boost.serving.explaining.inputs import MOST_LISTED, InputFeatures
from spark_hist_boost.serving.links import Params
from spark_hist_boost.serving.local import read_offsets
from spark_hist_boost.serving.models import Model
from spark_hist_boost.serving.schema import TIMES

_MISSING = "(missing)"  # The plots sort a column's strings, and cannot sort None among them.
_YEAR = 365.2425 * DAY


class _Time(float):
    """A time for the plots, which take only numbers and strings: a year that prints as a date."""

    text: str

    @classmethod
    def of(cls, seconds: float, text: str) -> "_Time":
        time = cls(1970 + seconds / _YEAR)
        time.text = text
        return time

    def __repr__(self) -> str:
        return self.text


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
        bases = bases + scorer.checked_offsets(read_offsets(rows, name))[:, None]
    inputs = InputFeatures(model.reader)
    return shap.Explanation(
        contributions if names else contributions[:, :, 0],
        base_values=bases if names else bases[:, 0],
        data=_raw_values(inputs, features, slots),
        feature_names=list(map(inputs.slot_name, slots.tolist())),
        output_names=names or None,
    )


def _raw_values(inputs: InputFeatures, features: Features, slots: np.ndarray) -> np.ndarray:
    """Return floats (rows, slots), or objects if any slot holds strings or times."""
    schema, data = inputs.reader.schema, features.numbers.columns(slots, 0, len(features))
    timed = [slot for slot, kind in schema.typed_slots.items() if kind in TIMES]
    places = np.flatnonzero(np.isin(slots, [*timed, *schema.text_slots, *schema.nominal]))
    data = data.astype(object) if len(places) else data
    for place, slot in zip(places, slots[places].tolist(), strict=True):
        shown = inputs.shown(slot, features.categories(slot))
        text = shown.astype(str).where(shown.notna(), _MISSING).tolist()
        data[:, place] = list(map(_Time.of, data[:, place], text)) if slot in timed else text
    return data
