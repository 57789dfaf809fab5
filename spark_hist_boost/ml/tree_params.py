"""The params of the trees."""

from collections.abc import Iterator
from dataclasses import replace

from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import checks
from spark_hist_boost.ml.params import CheckpointParams, ColumnParams, ExecutionParams
from spark_hist_boost.ml.stage_params import setting
from spark_hist_boost.trees.train.limits import MOST_DEPTH, MOST_LEAVES
from spark_hist_boost.trees.train.settings import (
    LOW_PRECISION_ROWS,
    USUAL_MIN_HESSIAN,
    TreeSettings,
)

_DEFAULT = TreeSettings()


class TreeParams(ColumnParams, ExecutionParams, CheckpointParams):
    categoricalFeatures = setting(
        None,
        checks.slots_or_names,
        "slots or names of numeric features to treat as categories, besides strings and slots "
        "with nominal metadata",
    )
    leafCol = setting(
        "", checks.text, "output column of each tree's leaf; empty for none", scoring=True
    )
    contributionCol = setting(
        "", checks.text, "output column of SHAP values, the bias last; empty for none", scoring=True
    )
    maxIter = setting(_DEFAULT.max_iter, checks.whole(0), "boosting iterations")
    stepSize = setting(_DEFAULT.step_size, checks.positive, "learning rate")
    maxLeaves = setting(_DEFAULT.max_leaves, checks.whole(2, MOST_LEAVES), "most leaves in a tree")
    maxDepth = setting(
        _DEFAULT.max_depth, checks.whole(-1, MOST_DEPTH), "most splits above a leaf; -1: any"
    )
    maxBins = setting(
        _DEFAULT.max_bins,
        checks.whole(2, 65535),
        "most bins for a numeric feature, besides missing values",
    )
    minInstancesPerNode = setting(
        _DEFAULT.min_instances_per_node, checks.whole(1), "fewest rows in a leaf"
    )
    minSumHessian = setting(
        USUAL_MIN_HESSIAN,
        checks.at_least_zero,
        "least sum of hessians in a leaf. While it is unset, it applies only to a regressor's "
        "loss function, and counts in typical rows' weights",
    )
    minSplitGain = setting(
        _DEFAULT.min_split_gain, checks.at_least_zero, "gain that a split must exceed"
    )
    regLambda = setting(_DEFAULT.reg_lambda, checks.at_least_zero, "L2 penalty on leaf values")
    regAlpha = setting(_DEFAULT.reg_alpha, checks.at_least_zero, "L1 penalty on leaf values")
    subsamplingRate = setting(
        _DEFAULT.subsampling_rate, checks.fraction, "share of the rows that an iteration uses"
    )
    featureFraction = setting(
        _DEFAULT.feature_fraction, checks.fraction, "share of the features that a tree uses"
    )
    featureSubsetStrategy = setting(
        _DEFAULT.feature_subset_strategy,
        checks.subset_strategy,
        "how many of its tree's features a node tries: all, auto (all), sqrt, log2, onethird, "
        "a fraction or a count",
    )
    seed = setting(_DEFAULT.seed, checks.whole(-(2**63), 2**63 - 1), "seed of all sampling")
    maxCategoriesPerSplit = setting(
        _DEFAULT.max_categories_per_split,
        checks.whole(1),
        "most categories that a split picks out from the rest",
    )
    minInstancesPerCategory = setting(
        _DEFAULT.min_instances_per_category,
        checks.whole(1),
        "fewest rows on each side of a many-against-many split, and between two tried ones",
    )
    categorySmoothing = setting(
        _DEFAULT.category_smoothing,
        checks.at_least_zero,
        "added to a category's hessian when ranking it; categories with fewer rows are not ranked",
    )
    categoryRegLambda = setting(
        _DEFAULT.category_reg_lambda,
        checks.at_least_zero,
        "added to regLambda for the children of a many-against-many split",
    )
    maxLeafStep = setting(
        _DEFAULT.max_leaf_step,
        checks.at_least_zero,
        "most that a leaf adds to or takes off a score, before stepSize; 0: at most 5 under a "
        "link, else any",
    )
    monotoneConstraints = setting(
        None,
        checks.directions,
        "1 where the score may only rise with a feature, -1 where it may only fall, else 0: a list "
        "with one for each feature, or a dict by name",
    )
    interactionConstraints = setting(
        None,
        checks.feature_groups,
        "lists of slots or names: features meet on a tree's path only if one list has them all",
    )
    boostingType = setting(
        _DEFAULT.boosting_type,
        checks.one_of("gbdt", "goss", "rf"),
        "gbdt; goss: sample the rows by their gradients; rf: a random forest",
    )
    topRate = setting(
        _DEFAULT.top_rate,
        checks.between(0, 1),
        "share of the rows that goss keeps for their gradients",
    )
    otherRate = setting(
        _DEFAULT.other_rate, checks.between(0, 1), "share of the rows that goss draws from the rest"
    )
    validationIndicatorCol = setting(
        None, checks.text, "boolean column: the rows where it is true are measured, not trained on"
    )
    earlyStoppingRounds = setting(
        _DEFAULT.early_stopping_rounds,
        checks.whole(0),
        "stop after this many iterations with no better first metric, and keep the best; 0: never",
    )
    validationTol = setting(
        _DEFAULT.validation_tol,
        checks.at_least_zero,
        "the share of the best metric (of at least 0.01) by which a better one must beat it",
    )
    treeLearner = setting(
        _DEFAULT.tree_learner,
        checks.one_of("data", "column", "voting"),
        "data: workers hold rows, and all features' histograms are merged; column: workers hold "
        "columns; voting: as data, but only the features that the workers elect are merged, so the "
        "model depends on the number of workers",
    )
    splitMethod = setting(
        _DEFAULT.split_method,
        checks.one_of("hist", "exact"),
        "hist: between bins; exact: between any two values, which implies the column learner",
    )
    gradientPrecision = setting(
        _DEFAULT.gradient_precision,
        checks.one_of("auto", "full", "low"),
        "low: gradients are rounded to about 11 bits, which is faster; auto: low from "
        f"{LOW_PRECISION_ROWS:,} rows, unless splits are exact or a few huge gradients would "
        "drown the rest. The absolute, Huber and quantile losses always have full precision",
    )
    device = setting(
        "cpu", checks.one_of("cpu", "cuda"), "cpu, or cuda for GPUs; it never changes the model"
    )
    topK = setting(
        _DEFAULT.top_k,
        checks.whole(1, 10_000),
        "most features that are elected for a node, under voting",
    )
    maxMemoryInMB = setting(
        _DEFAULT.max_memory_in_mb,
        checks.whole(0),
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
