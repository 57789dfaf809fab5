"""How a tree model leaves for LightGBM and XGBoost, and how theirs arrive."""

from collections.abc import Callable
from typing import Any, Self

import spark_hist_boost
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.model import Fitted
from spark_hist_boost.serving.schema import InputSchema
from spark_hist_boost.trees.ensemble import Ensemble
from spark_hist_boost.trees.formats.from_lightgbm import from_lightgbm
from spark_hist_boost.trees.formats.from_xgboost import from_xgboost
from spark_hist_boost.trees.formats.portable import Portable, Task
from spark_hist_boost.trees.formats.to_lightgbm import to_lightgbm
from spark_hist_boost.trees.formats.to_xgboost import to_xgboost

_MODELS = {
    "binary": "HistBoostClassificationModel",
    "multiclass": "HistBoostClassificationModel",
    "ranking": "HistBoostRankingModel",
}


class Exchangeable(Fitted):
    _ensemble: Ensemble

    def toLightGBM(self) -> str:
        """For `lightgbm.Booster(model_str=...)`, or for a file."""
        return to_lightgbm(self._portable())

    def toXGBoost(self) -> str:
        """For `xgboost.Booster(model_file=bytearray(..., "utf-8"))`, or for a `.json` file."""
        return to_xgboost(self._portable())

    @property
    def exportedCategories(self) -> dict[str, list]:
        """The features that an exported model takes as places in these lists."""
        return {self._space.name_of(slot): own for slot, own in self._portable().coded.items()}

    @classmethod
    def fromLightGBM(cls, text: str) -> Self:
        """`text` is `booster.model_to_string()`, or a model file's content."""
        return cls._imported(from_lightgbm, text, "LightGBM's text")

    @classmethod
    def fromXGBoost(cls, text: str | bytes) -> Self:
        """`text` is `booster.save_raw("json")`, or a `.json` model file's content."""
        return cls._imported(from_xgboost, text, "XGBoost's JSON")

    @classmethod
    def _imported(cls, read: Callable[[Any], Portable], text: Any, form: str) -> Self:
        try:
            found = read(text)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise InputError(f"This is not a whole model in {form} format: {error!r}") from None
        wanted = _MODELS.get(found.task, "HistBoostRegressionModel")
        if not issubclass(cls, getattr(spark_hist_boost, wanted)):
            raise InputError(f"This model's task is {found.task}. Use {wanted}.")
        space = InputSchema(found.width, found.names, found.text_slots, exact_categories=True)
        model = cls._of_portable(found, space)
        return model._set(featuresCols=model.featureNames) if found.text_slots else model

    @classmethod
    def _of_portable(cls, found: Portable, space: InputSchema) -> Self:
        raise NotImplementedError

    def _portable(self) -> Portable:
        space = self._space
        names = list(map(space.name_of, range(space.width))) if space.names else []
        return Portable(self._ensemble, self._task(), space.width, names, space.text_slots)

    def _task(self) -> Task:
        raise NotImplementedError
