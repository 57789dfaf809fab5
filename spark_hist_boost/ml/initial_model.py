"""An estimator's initial model: kept, saved with it, and matched to the new rows' features."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from spark_hist_boost.data.survey import Survey
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.resuming import Resumable
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.serving.matching import Match
from spark_hist_boost.serving.schema import NUMBERS, InputSchema, Kind, in_words
from spark_hist_boost.trees.model.ensemble import LEAF, Ensemble
from spark_hist_boost.trees.model.warm_start import translated


class Continuing(Resumable):
    """The model is no param, since Spark saves those as JSON."""

    _model_class: ClassVar[Any]
    _initial_model: Any = None

    def setInitialModel(self, model: Any) -> Self:
        """Add `maxIter` iterations to this model's trees. None clears it."""
        if model is not None and not isinstance(model, self._model_class):
            wanted, given = self._model_class.__name__, type(model).__name__
            raise InputError(f"The initial model must be a {wanted}, not a {given}.")
        self._initial_model = model
        return self

    def getInitialModel(self) -> Any:
        return self._initial_model

    def _set(self, **values: Any) -> Self:
        if "initialModel" in values:
            self.setInitialModel(values.pop("initialModel"))
        return super()._set(**values)

    def _prior(self, source: TrainingInput, width: int) -> Ensemble | None:
        """The initial model's trees, with the slots and the codes that these rows have."""
        if self._initial_model is None:
            return None
        if self._value("boostingType") == "rf":
            raise InputError("boostingType='rf' cannot go on from an initial model.")
        before, ensemble = self._initial_model._space, self._initial_model._ensemble
        match, now = self._match(source, width), source.space(width)
        used = sorted(set(ensemble.column("feature").tolist()) - {LEAF})
        slots = dict(zip(used, match.given_slots(used), strict=True))
        categorical = set(source.schema.categorical)
        for old, slot in slots.items():
            name = now.name_of(slot)
            if match.is_renamed(old):
                raise InputError(
                    f"The initial model has '{before.name_of(old)}' in place of '{name}'."
                )
            was = _kind(before.kind_of(old), old in ensemble.vocabularies)
            kind = _kind(now.kind_of(slot), slot in categorical)
            if was != kind and (before.kind_of(old) or {was, kind} & {"a string", "categorical"}):
                raise InputError(
                    f"Feature '{name}' is {was} in the initial model, but {kind} here."
                )
            if old in match.recodings and old not in ensemble.vocabularies:
                raise InputError(f"Feature '{name}' has other codes than in the initial model.")
        codes = {old: own.completed for old, own in match.recodings.items() if old in slots}
        return translated(ensemble, slots, codes)

    def _input_schema(self, source: TrainingInput, survey: Survey) -> InputSchema:
        """That of these rows. Values that only the initial model knew get codes after theirs."""
        width, initial = survey.width, self._initial_model
        has_missing = survey.has_missing or (initial is not None and initial._space.has_missing)
        # An export to XGBoost serves either sparse rows or NaN. Without NaN, fewer zeros decide.
        are_zeros = survey.nonzeros < survey.rows * width * (1 / 2 if has_missing else 4 / 5)
        now = replace(
            source.space(width),
            categorical=list(source.schema.categorical),
            sparse=survey.has_sparse_vectors or are_zeros,
            has_missing=has_missing,
        )
        if initial is None:
            return now
        match, known = self._match(source, width), self._initial_model._space.nominal
        nominal = dict(now.nominal)
        for old, slot in zip(known, match.given_slots(list(known)), strict=True):
            if recoding := match.recodings.get(old):
                nominal[slot] = [*nominal[slot], *(known[old][code] for code in recoding.lacked)]
            else:
                nominal[slot] = known[old]
        return replace(now, nominal=nominal)

    def _match(self, source: TrainingInput, width: int) -> Match:
        before = self._initial_model._space
        if before.width != width:
            raise InputError(f"The initial model has {before.width} features, not {width}.")
        return Match.of(before, source.inputs_of(width))

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        if self._initial_model is None:
            return {}, None
        state, table = self._initial_model._state()
        return {"initialModel": state}, table

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table | None) -> Self:
        saved = state.get("initialModel")
        return cls(initialModel=saved and cls._model_class._from_state(saved, table))


def _kind(kind: Kind | None, is_categorical: bool) -> str:
    if kind in (*NUMBERS, None):
        return "categorical" if is_categorical else "numeric"
    return in_words(kind)
