"""The constraint params, by slot."""

from dataclasses import replace

from spark_hist_boost.data.names import name_of
from spark_hist_boost.data.survey import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.training_input import slots_of
from spark_hist_boost.ml.tree_params import TreeParams
from spark_hist_boost.trees.train.settings import TreeSettings


def constrained_settings(params: TreeParams, schema: Schema, width: int) -> TreeSettings:
    groups = [
        _slots(group, schema, width, "interactionConstraints")
        for group in params._value("interactionConstraints") or []
    ]
    directions = _directions(params._value("monotoneConstraints") or {}, schema, width)
    return replace(
        params._tree_settings(), monotone_constraints=directions, interaction_constraints=groups
    )


def _directions(given: list | dict, schema: Schema, width: int) -> list[tuple[int, int]]:
    if isinstance(given, dict):
        slots = _slots(list(given), schema, width, "monotoneConstraints")
        listed = list(zip(slots, given.values(), strict=True))
    elif len(given) == width:
        listed = list(enumerate(given))
    else:
        raise InputError(f"monotoneConstraints has {len(given)} values, for {width} features.")
    monotone = [(slot, direction) for slot, direction in listed if direction]
    for slot in sorted({slot for slot, _ in monotone} & set(schema.categorical)):
        name = name_of(slot, schema.feature_names)
        raise InputError(f"monotoneConstraints has '{name}', whose categories have no order.")
    return monotone


def _slots(features: list[int | str], schema: Schema, width: int, param: str) -> list[int]:
    slots = list(slots_of(features, schema, param))
    if max(slots, default=0) >= width:
        raise InputError(f"{param} has slot {max(slots)}, but there are {width} features.")
    return slots
