"""How a tree model leaves for LightGBM and XGBoost, and how theirs arrive.

`trees/formats` reads and writes the files. Here is what those lack: our params that change a
prediction, and what the libraries' own objects know beside their trees. Those objects are known by
their members, so neither library is imported.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

import spark_hist_boost
from spark_hist_boost.data.features import Features
from spark_hist_boost.data.labels import Label
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.model import Fitted, FittedClassifier
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.model.ensemble import XGBOOST, Ensemble
from spark_hist_boost.trees.model.formats.export_input import LOSSES, ExportInput, refuse
from spark_hist_boost.trees.model.formats.lightgbm import from_lightgbm, to_lightgbm
from spark_hist_boost.trees.model.formats.portable import Portable, Task
from spark_hist_boost.trees.model.formats.xgboost import (
    from_xgboost,
    telling_from_missing,
    to_xgboost,
)

_MODELS = {
    "binary": "HistBoostClassificationModel",
    "multiclass": "HistBoostClassificationModel",
    "ranking": "HistBoostRankingModel",
}


class Exchangeable(Fitted):
    _ensemble: Ensemble

    def toLightGBM(self, *, accept: str | Sequence[str] = ()) -> str:
        """For `lightgbm.Booster(model_str=...)`, or for a file.

        Where the format cannot hold the model, the error names what to list in `accept`.
        """
        return to_lightgbm(self._portable(), self._accepted(accept))

    def toXGBoost(self, *, missing: float | None = None, accept: str | Sequence[str] = ()) -> str:
        """For `xgboost.Booster(model_file=bytearray(..., "utf-8"))`, or for a `.json` file.

        What XGBoost takes for missing is scored as the value `missing`: 0.0 for sparse matrices,
        NaN for dense ones. The default suits the rows of training. `accept` is as in `toLightGBM`.
        """
        model, accept = self._portable(), self._accepted(accept)
        missing = self._missing_in_xgboost(model) if missing is None else _number(missing)
        return to_xgboost(model, accept, missing)

    def toExportInput(self, frame: Any, *, missing: float | None = None) -> pd.DataFrame:
        """What `scoreLocal` takes, as a frame on which both exports give this model's scores.

        `missing` is that of `toXGBoost`. Unless it is NaN, that export cannot score every NaN.
        """
        inputs = ExportInput(self._portable())
        rows = inputs.frame(self._read_local(self._local_input().rows(frame)))
        if missing is None:
            missing = 0.0 if self._is_sparse and not self._space.has_missing else np.nan
        gaps = np.flatnonzero(rows.isna().any())
        if gaps.size and not np.isnan(_number(missing)):
            for slot in sorted(telling_from_missing(inputs, missing).intersection(gaps))[:1]:
                raise InputError(
                    f"Feature '{inputs.name_of(slot)}' has missing values, which the export to "
                    f"XGBoost scores as {missing:g}. To score dense rows, pass "
                    "missing=float('nan') here and to toXGBoost."
                )
        return rows.set_axis(frame.index) if isinstance(frame, pd.DataFrame) else rows

    @property
    def exportedCategories(self) -> dict[str, list]:
        """The features that an exported model takes, in an array, as places in these lists."""
        categories = ExportInput(self._portable()).categories.items()
        return {self._space.name_of(s): own.words for s, own in categories if not own.are_codes}

    @classmethod
    def fromLightGBM(
        cls, text: Any, *, iterations: int | None = None, frame: pd.DataFrame | None = None
    ) -> Self:
        """`text` is a `Booster` or an `LGBMModel`, or its text, which a model file holds.

        `iterations` keeps only the first ones. `frame` has the columns and the categories of
        training, in case the model does not tell them; it needs no rows.
        """

        def read() -> Portable:
            own = getattr(text, "booster_", text)
            if hasattr(own, "model_to_string"):  # by default it stops where `predict` does
                own = own.model_to_string(num_iteration=None if iterations is None else -1)
            return from_lightgbm(own.decode() if isinstance(own, bytes) else own, iterations, frame)

        return cls._imported(read, "LightGBM's text", getattr(text, "classes_", None))

    @classmethod
    def fromXGBoost(
        cls,
        text: Any,
        *,
        missing: float | None = None,
        iterations: int | None = None,
        frame: pd.DataFrame | None = None,
    ) -> Self:
        """`text` is a `Booster`, an `XGBModel` or a model of `xgboost.spark`, or its JSON.

        `missing` is XGBoost's: a number that counts as missing, beside NaN. Only the last two
        objects know it. `iterations` and `frame` are as in `fromLightGBM`.
        """
        if missing is None:
            is_of_spark = hasattr(text, "getOrDefault") and hasattr(text, "get_booster")
            missing = (
                text.getOrDefault("missing") if is_of_spark else getattr(text, "missing", None)
            )
        missing = None if missing is None else _number(missing)
        if iterations is None and hasattr(text, "num_boosted_rounds"):
            iterations = text.num_boosted_rounds() or None  # a Booster ignores its best_iteration

        def read() -> Portable:
            own = text.get_booster() if hasattr(text, "get_booster") else text
            own = own.save_raw("json") if hasattr(own, "save_raw") else own
            return from_xgboost(own, iterations, frame, missing)

        return cls._imported(read, "XGBoost's JSON")

    @classmethod
    def _imported(cls, read: Callable[[], Portable], form: str, labels: Any = None) -> Self:
        try:
            found = read()
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            fault = f"{type(error).__name__}: {error}"[:200]
            raise InputError(
                f"This is not a whole model in {form} format ({fault}). Pass the library's own "
                "object, or the content of such a file."
            ) from None
        wanted = _MODELS.get(found.task, "HistBoostRegressionModel")
        if not issubclass(cls, getattr(spark_hist_boost, wanted)):
            raise InputError(f"This model's task is {found.task}. Use {wanted}.")
        space = InputSchema(
            found.width,
            found.names,
            found.text_slots,
            categorical=list(found.categorical),
            exact_categories=True,
        )
        model = cls._of_portable(found, space, [] if labels is None else np.array(labels).tolist())
        return model._set(featuresCols=model.featureNames) if found.text_slots else model

    @classmethod
    def _of_portable(cls, found: Portable, space: InputSchema, labels: list[Label]) -> Self:
        """`labels` are the classes, if the library knew them."""
        raise NotImplementedError

    def _read_local(self, data: Any) -> Features:
        """Spark's sparse vectors are another matter: `xgboost.spark` fills them with zeros."""
        conventions = self._ensemble.conventions
        if hasattr(data, "tocsr") and conventions.library == XGBOOST and conventions.missing != 0:
            raise InputError(
                "XGBoost takes an absent entry of a SciPy matrix for missing, and this model for "
                "0. Import it with missing=0.0, or pass toarray() if those entries are zeros."
            )
        return super()._read_local(data)

    def _portable(self) -> Portable:
        space, task = self._space, self._task()
        names = list(map(space.name_of, range(space.width))) if space.names else []
        slots = space.text_slots, space.categorical
        return Portable(self._ensemble, task, space.width, names, *slots)

    def _task(self) -> Task:
        raise NotImplementedError

    def _accepted(self, accept: str | Sequence[str]) -> list[str]:
        """As a list. Raises if it lacks a param that neither format holds."""
        accept = [accept] if isinstance(accept, str) else accept
        if not isinstance(accept, Sequence) or not set(accept) <= set(LOSSES):
            raise InputError(f"accept must list some of {', '.join(LOSSES)}, not {accept!r}.")
        if name := self._value("offsetCol"):
            fault = f"An export cannot add column '{name}' (offsetCol) to its scores."
            refuse("offsetCol", accept, fault)
        if isinstance(self, FittedClassifier) and len(set(self._value("thresholds") or ())) > 1:
            refuse("thresholds", accept, "An export cannot choose the class by thresholds.")
        return list(accept)

    @property
    def _is_sparse(self) -> bool:
        """Whoever has strings passes frames, in which unknown categories become NaN."""
        return self._space.sparse and not self.exportedCategories

    def _missing_in_xgboost(self, model: Portable) -> float:
        """XGBoost cannot tell NaN from an absent entry, so the one that training had is kept."""
        space, marker = self._space, model.ensemble.conventions.missing
        if marker is not None:
            raise InputError(
                f"The model takes {marker:g} for a missing value, which XGBoost's file cannot say. "
                f"Export it with missing={marker}, and give XGBoost the same."
            )
        if not self._is_sparse:
            return np.nan
        if space.has_missing and telling_from_missing(ExportInput(model), 0.0):
            raise InputError(
                "The model was trained on many zeros and on NaN, and XGBoost cannot tell an absent "
                "entry from NaN. Pass missing=float('nan') if it will score dense rows, or "
                "missing=0.0 for sparse ones, where NaN will then count as 0."
            )
        return np.nan if space.has_missing else 0.0


def _number(missing: Any) -> float:
    if not isinstance(missing, Real):
        raise InputError(f"missing must be a number, not {missing!r}.")
    return float(missing)
