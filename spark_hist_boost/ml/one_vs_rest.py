"""A clear refusal where MLlib's `OneVsRest` cannot pass on the columns that a classifier reads.

`OneVsRest` selects its label and one vector column before it calls anything of its classifier,
and fails there with a long error about a column `features` that the user never named. No method
of ours runs in time to say why, so its fit gets a check in front. Other classifiers pass it.
"""

from functools import wraps
from typing import Any

from pyspark.ml.classification import OneVsRest
from pyspark.sql import DataFrame

from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.columns import find_columns, require_spark
from spark_hist_boost.ml.params import ColumnParams

_NOT_PASSED_ON = {
    "featuresCols": ", or use VectorAssembler",
    "weightCol": ", or set it on OneVsRest",
    "validationIndicatorCol": "",
}
_fit = OneVsRest._fit


@wraps(_fit)
def _checked_fit(self: OneVsRest, dataset: DataFrame) -> Any:
    classifier = self.getClassifier()
    if isinstance(classifier, ColumnParams):
        require_spark(dataset, "fit")
        for param, remedy in _NOT_PASSED_ON.items():
            if classifier._value(param) and not (param == "weightCol" and self.isSet(param)):
                raise InputError(
                    f"OneVsRest passes on one vector column, and no {param}. Fit the "
                    f"{type(classifier).__name__} itself, which takes many classes{remedy}."
                )
        find_columns(dataset, [self.getFeaturesCol()], "OneVsRest's own featuresCol")
        (label,) = find_columns(dataset, [self.getLabelCol()], "OneVsRest's own labelCol")
        label.plain("Under OneVsRest, label column", text=False)
    return _fit(self, dataset)


def check_one_vs_rest() -> None:
    OneVsRest._fit = _checked_fit  # type: ignore[method-assign]
