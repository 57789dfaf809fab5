"""The params of logistic regression. `LinearSettings` has the defaults of those that it carries."""

from typing import Any, Self

from spark_hist_boost.errors import InputError
from spark_hist_boost.linear.problem import LinearSettings
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.params import (
    CheckpointParams,
    ClassParams,
    ColumnParams,
    ServerParams,
    declare_param,
)

_DEFAULT = LinearSettings()


class LogisticParams(ColumnParams, ClassParams, ServerParams, CheckpointParams):
    """The params of `FetchPushLogisticRegression` and its model."""

    featuresCols = declare_param(
        None,
        validators.column_names,
        "Columns of numbers, booleans, strings, times, arrays or vectors to use as features. Set "
        "it in place of featuresCol to do without encoders, an Imputer and a VectorAssembler.",
        scoring=True,
    )
    categoricalFeatures = declare_param(
        None,
        validators.slots_or_names,
        "Indices or names of numeric features to treat as categories. Set it for codes that have "
        "no order. Strings, and plain columns with nominal metadata, are categorical anyway.",
    )
    calendarFeatures = declare_param(
        _DEFAULT.calendar_features,
        validators.boolean,
        "Whether a date or a time also gets coefficients for its hour, weekday and month, and has "
        "its trend held within the range of training. Turn it off to use it as a plain number.",
    )
    minCategoryRows = declare_param(
        _DEFAULT.min_category_rows,
        validators.whole(1),
        "Minimum rows of a category that gets its own coefficient. Rarer and unknown ones share "
        "one. Raise it for a smaller model.",
    )
    categoryRegParam = declare_param(
        None,
        validators.at_least_zero,
        "Strength of a further L2 penalty on the unscaled coefficients of categories, parts of "
        "times and missing values. By default each column gets its own, from the data. Set 0 for "
        "plain maximum likelihood, as when the weights are counts of rows.",
    )
    solver = declare_param(
        _DEFAULT.solver,
        validators.one_of("l-bfgs", "sgd"),
        "The optimiser: 'l-bfgs' is usually faster, and gives exact zeros under an L1 penalty. "
        "Choose 'sgd' for a few passes over very many rows.",
    )
    family = declare_param(
        "auto",
        validators.one_of("auto", "binomial", "multinomial"),
        "Whether to fit one set of coefficients for two classes ('binomial'), or a set for each "
        "class ('multinomial'). 'auto' is binomial for two classes. Set 'binomial' for two labels "
        "such as 1 and 2, which otherwise count as three classes.",
    )
    tol = declare_param(
        _DEFAULT.tol,
        validators.at_least_zero,
        "Training stops once the objective improves by less than this share of itself. Lower it "
        "for more exact coefficients, or raise it for a faster fit.",
    )
    regParam = declare_param(
        _DEFAULT.reg_param,
        validators.at_least_zero,
        "Strength of the penalty on the coefficients. Raise it if the model overfits, or does not "
        "converge.",
    )
    elasticNetParam = declare_param(
        _DEFAULT.elastic_net_param,
        validators.share,
        "Share of the penalty that is L1. The rest is L2. Raise it to make more coefficients "
        "exactly 0.",
    )
    fitIntercept = declare_param(
        _DEFAULT.fit_intercept,
        validators.boolean,
        "Whether to fit an intercept, which is never penalised. Turn it off only if a row of zeros "
        "must get a margin of 0.",
    )
    standardization = declare_param(
        _DEFAULT.standardization,
        validators.boolean,
        "Whether the penalty treats every feature as if scaled to a variance of 1. Turn it off to "
        "penalise the coefficients in the features' own units.",
    )
    stepSize = declare_param(
        _DEFAULT.step_size,
        validators.positive,
        "Size of each weight's first steps under solver='sgd'. Lower it if the loss jumps about, "
        "or raise it if the loss falls slowly.",
    )
    threshold = declare_param(
        0.5,
        validators.share,
        "With two classes, the second is predicted if its probability is above this value. Lower "
        "it to predict that class more often. Setting it clears thresholds.",
        scoring=True,
    )

    def copy(self, extra: dict | None = None) -> Self:
        """Copy the stage. A `threshold` in `extra` replaces `thresholds`, as setting it does."""
        copied = super().copy(extra)  # Spark sets the params in alphabetical order.
        if extra and self.threshold in extra and self.thresholds not in extra:
            copied._set(threshold=extra[self.threshold])
        return copied

    def _set(self, **values: Any) -> Self:
        """As in MLlib, setting `threshold` or `thresholds` clears the other."""
        given = [name for name in ("threshold", "thresholds") if values.get(name) is not None]
        if len(given) == 2:
            raise InputError("threshold and thresholds are both given. Set only one of them.")
        cleared = {"threshold": None, "thresholds": None} if given else {}
        return super()._set(**(cleared | values))
