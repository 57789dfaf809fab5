"""Matching an initial model's features and category codes to those of a fit's new rows."""

from dataclasses import replace
from typing import Any

from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.serving.schema import NUMBERS, InputSchema, Kind, Match, in_words
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble, translated


def initial_trees(initial: Any, source: TrainingInput, width: int) -> Ensemble:
    """Return the initial model's trees, translated to the new rows' slots and category codes."""
    match, ensemble = _match_features(initial, source, width), initial._ensemble
    before, now = initial._schema, source.input_schema(width)
    used = sorted(set(ensemble.sources.tolist()) - {LEAF})
    slots = dict(zip(used, match.given_slots(used), strict=True))
    categorical = set(source.schema.categorical)
    for old, slot in slots.items():
        name = now.name_of(slot)
        if match.is_renamed(old):
            raise InputError(f"The initial model has '{before.name_of(old)}' in place of '{name}'.")
        was = _describe_kind(before.kind_of(old), old in ensemble.known_categories)
        kind = _describe_kind(now.kind_of(slot), slot in categorical)
        # A model that did not record the column's type, such as an imported one, takes times too.
        if was != kind and (before.kind_of(old) or {was, kind} & {"a string", "categorical"}):
            raise InputError(f"Feature '{name}' is {was} in the initial model, but {kind} here.")
        if old in match.recodings and old not in ensemble.known_categories:
            raise InputError(f"Feature '{name}' has other codes than in the initial model.")
    codes = {old: recoding.completed for old, recoding in match.recodings.items() if old in slots}
    return translated(ensemble, slots, codes)


def with_initial_codes(schema: InputSchema, initial: Any, source: TrainingInput) -> InputSchema:
    """Give the nominal values that only the initial model knew codes after those of the rows."""
    match, known = _match_features(initial, source, schema.width), initial._schema.nominal
    nominal = dict(schema.nominal)
    for old, slot in zip(known, match.given_slots(list(known)), strict=True):
        if recoding := match.recodings.get(old):
            nominal[slot] = [*nominal[slot], *(known[old][code] for code in recoding.lacked)]
        else:
            nominal[slot] = known[old]
    return replace(schema, nominal=nominal)


def _match_features(initial: Any, source: TrainingInput, width: int) -> Match:
    if initial.numFeatures != width:
        raise InputError(f"The initial model has {initial.numFeatures} features, not {width}.")
    return Match.of(initial._schema, source.inputs_of(width))


def _describe_kind(kind: Kind | None, is_categorical: bool) -> str:
    if kind in (*NUMBERS, None):
        return "categorical" if is_categorical else "numeric"
    return in_words(kind)
