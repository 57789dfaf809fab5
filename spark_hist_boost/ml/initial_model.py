"""An estimator's initial model: kept, saved with it, and checked against the features."""

from typing import Any, ClassVar, Self

import pyarrow as pa

from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.resuming import Resumable
from spark_hist_boost.ml.training_input import TrainingInput
from spark_hist_boost.trees.ensemble import LEAF, Ensemble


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

    def _prior(self) -> Ensemble | None:
        return None if self._initial_model is None else self._initial_model._ensemble

    def _check_initial_model(self, source: TrainingInput, width: int) -> None:
        if self._initial_model is None:
            return
        if self._value("boostingType") == "rf":
            raise InputError("boostingType='rf' cannot go on from an initial model.")
        before, now = self._initial_model._space, source.space(width)
        if before.width != width:
            raise InputError(f"The initial model has {before.width} features, not {width}.")
        ensemble, categorical = self._initial_model._ensemble, set(source.schema.categorical)
        for slot in sorted(set(ensemble.column("feature").tolist()) - {LEAF}):
            name = now.name_of(slot)
            if before.names and now.names and before.name_of(slot) != name:
                raise InputError(
                    f"The initial model has '{before.name_of(slot)}' in place of '{name}'."
                )
            was = _kind(slot in before.text_slots, slot in ensemble.vocabularies)
            if was != (kind := _kind(slot in now.text_slots, slot in categorical)):
                raise InputError(
                    f"Feature '{name}' is {was} in the initial model, but {kind} here."
                )

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        if self._initial_model is None:
            return {}, None
        state, table = self._initial_model._state()
        return {"initialModel": state}, table

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table | None) -> Self:
        saved = state.get("initialModel")
        return cls(initialModel=saved and cls._model_class._from_state(saved, table))


def _kind(is_text: bool, is_categorical: bool) -> str:
    return "a string" if is_text else "categorical" if is_categorical else "numeric"
