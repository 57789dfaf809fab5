"""The constraint params, by slot.

The params of the trees.
"""

from collections.abc import Iterator
from dataclasses import replace

from spark_hist_boost.data.features import name_of
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.columns import slots_of
from spark_hist_boost.ml.params import CheckpointParams, ColumnParams, ExecutionParams, setting
from spark_hist_boost.trees.train.settings import (
    LOW_PRECISION_ROWS,
    MOST_DEPTH,
    MOST_LEAVES,
    USUAL_MIN_HESSIAN,
    TreeSettings,
)

_DEFAULT = TreeSettings()


class TreeParams(ColumnParams, ExecutionParams, CheckpointParams):
    categoricalFeatures = setting(
        None,
        validators.slots_or_names,
        "slots or names of numeric features to treat as categories, besides strings and slots "
        "with nominal metadata",
    )
    leafCol = setting(
        "", validators.text, "output column of each tree's leaf; empty for none", scoring=True
    )
    contributionCol = setting(
        "",
        validators.text,
        "output column of SHAP values, the bias last; empty for none",
        scoring=True,
    )
    maxIter = setting(_DEFAULT.max_iter, validators.whole(0), "boosting iterations")
    stepSize = setting(_DEFAULT.step_size, validators.positive, "learning rate")
    maxLeaves = setting(
        _DEFAULT.max_leaves, validators.whole(2, MOST_LEAVES), "most leaves in a tree"
    )
    maxDepth = setting(
        _DEFAULT.max_depth, validators.whole(-1, MOST_DEPTH), "most splits above a leaf; -1: any"
    )
    maxBins = setting(
        _DEFAULT.max_bins,
        validators.whole(2, 65535),
        "most bins for a numeric feature, besides missing values",
    )
    minInstancesPerNode = setting(
        _DEFAULT.min_instances_per_node, validators.whole(1), "fewest rows in a leaf"
    )
    minSumHessian = setting(
        USUAL_MIN_HESSIAN,
        validators.at_least_zero,
        "least sum of hessians in a leaf. While it is unset, it applies only to a regressor's "
        "loss function, and counts in typical rows' weights",
    )
    minSplitGain = setting(
        _DEFAULT.min_split_gain, validators.at_least_zero, "gain that a split must exceed"
    )
    regLambda = setting(_DEFAULT.reg_lambda, validators.at_least_zero, "L2 penalty on leaf values")
    regAlpha = setting(_DEFAULT.reg_alpha, validators.at_least_zero, "L1 penalty on leaf values")
    subsamplingRate = setting(
        _DEFAULT.subsampling_rate, validators.fraction, "share of the rows that an iteration uses"
    )
    featureFraction = setting(
        _DEFAULT.feature_fraction, validators.fraction, "share of the features that a tree uses"
    )
    featureSubsetStrategy = setting(
        _DEFAULT.feature_subset_strategy,
        validators.subset_strategy,
        "how many of its tree's features a node tries: all, auto (all), sqrt, log2, onethird, "
        "a fraction or a count",
    )
    seed = setting(_DEFAULT.seed, validators.whole(-(2**63), 2**63 - 1), "seed of all sampling")
    maxCategoriesPerSplit = setting(
        _DEFAULT.max_categories_per_split,
        validators.whole(1),
        "most categories that a split picks out from the rest",
    )
    minInstancesPerCategory = setting(
        _DEFAULT.min_instances_per_category,
        validators.whole(1),
        "fewest rows on each side of a many-against-many split, and between two tried ones",
    )
    categorySmoothing = setting(
        _DEFAULT.category_smoothing,
        validators.at_least_zero,
        "added to a category's hessian when ranking it; categories with fewer rows are not ranked",
    )
    categoryRegLambda = setting(
        _DEFAULT.category_reg_lambda,
        validators.at_least_zero,
        "added to regLambda for the children of a many-against-many split",
    )
    maxLeafStep = setting(
        _DEFAULT.max_leaf_step,
        validators.at_least_zero,
        "most that a leaf adds to or takes off a score, before stepSize; 0: at most 5 under a "
        "link, else any",
    )
    monotoneConstraints = setting(
        None,
        validators.directions,
        "1 where the score may only rise with a feature, -1 where it may only fall, else 0: a list "
        "with one for each feature, or a dict by name",
    )
    interactionConstraints = setting(
        None,
        validators.feature_groups,
        "lists of slots or names: features meet on a tree's path only if one list has them all",
    )
    boostingType = setting(
        _DEFAULT.boosting_type,
        validators.one_of("gbdt", "goss", "rf"),
        "gbdt; goss: sample the rows by their gradients; rf: a random forest",
    )
    topRate = setting(
        _DEFAULT.top_rate,
        validators.between(0, 1),
        "share of the rows that goss keeps for their gradients",
    )
    otherRate = setting(
        _DEFAULT.other_rate,
        validators.between(0, 1),
        "share of the rows that goss draws from the rest",
    )
    validationIndicatorCol = setting(
        None,
        validators.text,
        "boolean column: the rows where it is true are measured, not trained on",
    )
    earlyStoppingRounds = setting(
        _DEFAULT.early_stopping_rounds,
        validators.whole(0),
        "stop after this many iterations with no better first metric, and keep the best; 0: never",
    )
    validationTol = setting(
        _DEFAULT.validation_tol,
        validators.at_least_zero,
        "the share of the best metric (of at least 0.01) by which a better one must beat it",
    )
    treeLearner = setting(
        _DEFAULT.tree_learner,
        validators.one_of("data", "column", "voting"),
        "data: workers hold rows, and all features' histograms are merged; column: workers hold "
        "columns; voting: as data, but only the features that the workers elect are merged, so the "
        "model depends on the number of workers",
    )
    splitMethod = setting(
        _DEFAULT.split_method,
        validators.one_of("hist", "exact"),
        "hist: between bins; exact: between any two values, which implies the column learner",
    )
    gradientPrecision = setting(
        _DEFAULT.gradient_precision,
        validators.one_of("auto", "full", "low"),
        "low: gradients are rounded to about 11 bits, which is faster; auto: low from "
        f"{LOW_PRECISION_ROWS:,} rows, unless splits are exact or a few huge gradients would "
        "drown the rest. The absolute, Huber and quantile losses always have full precision",
    )
    device = setting(
        "cpu", validators.one_of("cpu", "cuda"), "cpu, or cuda for GPUs; it never changes the model"
    )
    topK = setting(
        _DEFAULT.top_k,
        validators.whole(1, 10_000),
        "most features that are elected for a node, under voting",
    )
    maxMemoryInMB = setting(
        _DEFAULT.max_memory_in_mb,
        validators.whole(0),
        "most that a process keeps of parents' histograms; it never changes the model",
    )

    def _tree_settings(self) -> TreeSettings:
        """Without the constraints, which need the features."""
        unresolved = self._as_settings(TreeSettings)
        settings = replace(unresolved, monotone_constraints=(), interaction_constraints=())
        if not self.isSet("minSumHessian"):
            settings = replace(settings, min_sum_hessian=None)
        for conflict in self._conflicts(settings):
            raise InputError(conflict)
        return settings

    def _conflicts(self, settings: TreeSettings) -> Iterator[str]:
        if settings.exact and self.isSet("treeLearner") and settings.tree_learner != "column":
            yield (
                f"splitMethod='exact' needs treeLearner='column', not '{settings.tree_learner}'. "
                "Leave treeLearner unset, or use splitMethod='hist'."
            )
        if settings.early_stopping_rounds and not self._value("validationIndicatorCol"):
            yield "earlyStoppingRounds needs validation rows. Set validationIndicatorCol."
        if settings.boosting_type == "goss" and settings.subsampling_rate < 1:
            yield "boostingType='goss' samples by topRate and otherRate: unset subsamplingRate."
        if settings.boosting_type == "goss" and settings.top_rate + settings.other_rate > 1:
            yield "topRate and otherRate must add up to at most 1."
        every_feature = settings.feature_subset_strategy in ("all", "auto")
        whole = every_feature and settings.feature_fraction == settings.subsampling_rate == 1
        if settings.is_forest and whole:
            yield (
                "boostingType='rf' would grow the same tree again and again. Set subsamplingRate, "
                "featureFraction or featureSubsetStrategy."
            )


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
