"""The params that all tree estimators and their models share. `loss_params.py` has the others.

Each param that shapes the trees has a field of the same name in `TreeSettings`, which holds its
default and carries it to the training code. `constrained_settings` makes that object for a fit.
"""

from dataclasses import replace

from spark_hist_boost.data.features import name_of
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import validators
from spark_hist_boost.ml.params import (
    CheckpointParams,
    ColumnParams,
    ExecutionParams,
    declare_param,
    param_name,
)
from spark_hist_boost.ml.training_input import slots_of
from spark_hist_boost.trees.train.settings import (
    LOW_PRECISION_ROWS,
    MOST_DEPTH,
    MOST_LEAVES,
    USUAL_MIN_HESSIAN,
    TreeSettings,
)
from spark_hist_boost.trees.train.tuning import CHOSEN

_DEFAULT = TreeSettings()


class TreeParams(ColumnParams, ExecutionParams, CheckpointParams):
    """The params that all estimators of trees share."""

    # Boosting
    maxIter = declare_param(
        _DEFAULT.max_iter,
        validators.whole(0),
        "Number of boosting iterations. Each adds a tree, or one for each class if there are more "
        "than two. While neither this nor stepSize is set, the fit chooses both, and other unset "
        "params too. Set it for exactly that many trees, with the defaults listed here.",
    )
    stepSize = declare_param(
        _DEFAULT.step_size,
        validators.positive,
        "Learning rate, which scales every tree. Lower it and raise maxIter for a more accurate "
        "model that takes longer to train. Setting it turns automatic mode off, as maxIter does.",
    )
    boostingType = declare_param(
        _DEFAULT.boosting_type,
        validators.one_of("gbdt", "goss", "dart", "rf"),
        "'gbdt' is ordinary gradient boosting. 'goss' trains each iteration on a sample that "
        "favours rows with large gradients. 'dart' leaves some earlier trees out of each "
        "iteration. 'rf' averages the trees into a random forest.",
    )

    # The size of a tree, and its regularisation
    maxLeaves = declare_param(
        _DEFAULT.max_leaves,
        validators.whole(2, MOST_LEAVES),
        "Maximum leaves in a tree. Raise it for large data, and lower it if the model overfits.",
    )
    maxDepth = declare_param(
        _DEFAULT.max_depth,
        validators.whole(-1, MOST_DEPTH),
        "Maximum splits from the root to a leaf, or -1 for no limit. Set it if the model "
        "overfits. maxLeaves still applies.",
    )
    minInstancesPerNode = declare_param(
        _DEFAULT.min_instances_per_node,
        validators.whole(1),
        "Minimum rows in a leaf. Raise it if the model overfits, and lower it for small data.",
    )
    minSumHessian = declare_param(
        USUAL_MIN_HESSIAN,
        validators.at_least_zero,
        "Minimum sum of hessians in a leaf. Set it to forbid leaves with little weight. The "
        "default applies only to a regressor's custom loss, and is scaled by the typical row "
        "weight.",
    )
    minSplitGain = declare_param(
        _DEFAULT.min_split_gain,
        validators.at_least_zero,
        "Gain that a split must exceed, summed over the node's rows. Raise it to drop weak splits.",
    )
    regLambda = declare_param(
        _DEFAULT.reg_lambda,
        validators.at_least_zero,
        "L2 penalty on leaf values. Raise it if small leaves overfit.",
    )
    regAlpha = declare_param(
        _DEFAULT.reg_alpha,
        validators.at_least_zero,
        "L1 penalty on leaf values. Raise it to shrink weak leaves to exactly 0.",
    )
    maxLeafStep = declare_param(
        _DEFAULT.max_leaf_step,
        validators.at_least_zero,
        "Maximum absolute value of a leaf, before stepSize is applied. Set it for more cautious "
        "steps. 0 means at most 5 if scores are logarithms (classification, ranking, "
        "survival, Poisson, gamma and Tweedie), and no limit otherwise.",
    )

    # Sampling
    subsamplingRate = declare_param(
        _DEFAULT.subsampling_rate,
        validators.fraction,
        "Fraction of the rows that each iteration samples. Lower it if the model overfits.",
    )
    featureFraction = declare_param(
        _DEFAULT.feature_fraction,
        validators.fraction,
        "Fraction of the features that each tree samples. Lower it if the model overfits.",
    )
    featureSubsetStrategy = declare_param(
        _DEFAULT.feature_subset_strategy,
        validators.subset_strategy,
        "How many of its tree's features each node samples: 'all' (or 'auto'), 'sqrt', 'log2', "
        "'onethird', a fraction or a count. Lower it if a few features dominate every tree.",
    )
    maxThresholds = declare_param(
        _DEFAULT.max_thresholds,
        validators.whole(0),
        "How many thresholds of a feature each node tries, evenly spaced from a random start, or 0 "
        "for all. Lower it for a smoother model on small data. Sparse features and exact splits "
        "always try all.",
    )
    topRate = declare_param(
        _DEFAULT.top_rate,
        validators.between(0, 1),
        "Fraction of the rows that 'goss' keeps because their gradients are the largest. Raise it "
        "if sampling costs accuracy.",
    )
    otherRate = declare_param(
        _DEFAULT.other_rate,
        validators.between(0, 1),
        "Fraction of all rows that 'goss' draws at random from those that topRate leaves. Raise "
        "it if sampling costs accuracy.",
    )
    dropRate = declare_param(
        _DEFAULT.drop_rate,
        validators.share,
        "Fraction of the earlier trees that 'dart' leaves out, in about half of the iterations, "
        "and at most about 50. Raise it if the model overfits.",
    )
    seed = declare_param(
        _DEFAULT.seed,
        validators.whole(-(2**63), 2**63 - 1),
        "Seed for sampling rows and features. Change it to draw other samples.",
    )

    # Categorical features. A feature with over three categories is split into two groups of them.
    categoricalFeatures = declare_param(
        None,
        validators.slots_or_names,
        "Indices or names of numeric features to treat as categories. Set it for codes that have "
        "no order. Strings and features with nominal metadata are categorical anyway.",
    )
    targetEncodingThreshold = declare_param(
        _DEFAULT.target_encoding_threshold,
        validators.whole(0),
        "A categorical feature with more categories than this is split by its target statistics, "
        "which a row's own label never enters. 0 turns that off. Raise it if such a feature "
        "matters only together with others.",
    )
    maxCategoriesPerSplit = declare_param(
        _DEFAULT.max_categories_per_split,
        validators.whole(1),
        "Maximum categories that a split separates from the rest. Lower it if categories overfit.",
    )
    minInstancesPerCategory = declare_param(
        _DEFAULT.min_instances_per_category,
        validators.whole(1),
        "Minimum rows on each side of a split that groups categories, and between two groupings "
        "that are tried. Raise it if categories overfit, and lower it for small data.",
    )
    categorySmoothing = declare_param(
        _DEFAULT.category_smoothing,
        validators.at_least_zero,
        "Amount added to a category's hessian when categories are ranked for a split. A category "
        "with fewer rows than this is not ranked. Raise it if rare categories overfit.",
    )
    categoryRegLambda = declare_param(
        _DEFAULT.category_reg_lambda,
        validators.at_least_zero,
        "L2 penalty added to regLambda for a split that groups categories. Raise it if categories "
        "overfit.",
    )

    calendarFeatures = declare_param(
        _DEFAULT.calendar_features,
        validators.boolean,
        "Whether trees may also split on a date's or a time's hour, weekday and day of the year. "
        "Turn it off if only the order of the times should count.",
    )

    # Constraints and validation
    monotoneConstraints = declare_param(
        None,
        validators.directions,
        "Forces the score to only rise (1) or only fall (-1) as a feature grows; 0 leaves it "
        "free. Give a list with a value for each feature, or a dict by feature name.",
    )
    interactionConstraints = declare_param(
        None,
        validators.feature_groups,
        "Limits which features may interact. Give lists of indices or names: features share a "
        "path from root to leaf only if one list has them all.",
    )
    validationIndicatorCol = declare_param(
        None,
        validators.text,
        "Boolean column that marks validation rows, which are measured after each iteration and "
        "not trained on. Set it for early stopping or for the model's metricHistory.",
    )
    earlyStoppingRounds = declare_param(
        _DEFAULT.early_stopping_rounds,
        validators.whole(0),
        "Stops the fit once the first validation metric has not improved for this many "
        "iterations, and keeps the trees up to the best. 0 turns it off. Set it instead of tuning "
        "maxIter.",
    )
    validationTol = declare_param(
        _DEFAULT.validation_tol,
        validators.at_least_zero,
        "Minimum relative improvement that resets early stopping: a metric must beat the best by "
        "more than validationTol * max(abs(best), 0.01). Raise it to stop sooner.",
    )

    # How splits are found
    maxBins = declare_param(
        _DEFAULT.max_bins,
        validators.whole(2, 65535),
        "Maximum bins for a numeric feature, besides the bin for missing values. Raise it for "
        "finer thresholds, and lower it for speed.",
    )
    splitMethod = declare_param(
        _DEFAULT.split_method,
        validators.one_of("hist", "exact"),
        "'hist' tries thresholds between bins. 'exact' tries them between any two values, which "
        "is slower and implies treeLearner='column'. Use it if bins are too coarse.",
    )
    treeLearner = declare_param(
        _DEFAULT.tree_learner,
        validators.one_of("data", "column", "voting"),
        "How workers share the work. With 'data' each holds some rows, and all histograms are "
        "merged. With 'column' each holds some features. 'voting' is like 'data', but merges only "
        "the features that the workers elect, so the model depends on the number of workers. The "
        "last two send less over the network on very wide data.",
    )
    topK = declare_param(
        _DEFAULT.top_k,
        validators.whole(1, 10_000),
        "Maximum features that 'voting' elects for a node. Raise it if voting costs accuracy.",
    )
    gradientPrecision = declare_param(
        _DEFAULT.gradient_precision,
        validators.one_of("auto", "full", "low"),
        "'low' rounds gradients to about 11 bits, which is faster; set 'full' to prevent that. "
        f"'auto' rounds from {LOW_PRECISION_ROWS:,} rows on, unless splits are exact or a few "
        "huge gradients would drown the rest. The absolute, Huber and quantile losses never "
        "round.",
    )
    device = declare_param(
        "cpu",
        validators.one_of("cpu", "cuda"),
        "Set it to 'cuda' to train on NVIDIA GPUs. It never changes the model.",
    )
    maxMemoryInMB = declare_param(
        _DEFAULT.max_memory_in_mb,
        validators.whole(0),
        "Memory in which each process keeps histograms for subtraction. Raise it to speed up "
        "large trees on wide data, and lower it if workers run short. It never changes the model.",
    )

    leafCol = declare_param(
        "",
        validators.text,
        "Output column of the leaf that a row reaches in each tree. Set it to add the column.",
        scoring=True,
    )

    def _open_params(self) -> list[str]:
        """Return the params that a fit would choose. There are none outside automatic mode."""
        if self.isSet("maxIter") or self.isSet("stepSize"):
            return []
        return [name for name in map(param_name, CHOSEN) if not self.isSet(name)]

    def _tree_settings(self) -> TreeSettings:
        """Return the validated settings, without the constraints, which need the schema."""
        settings = self._as_settings(TreeSettings)
        settings = replace(settings, monotone_constraints=(), interaction_constraints=())
        if not self.isSet("minSumHessian"):
            settings = replace(settings, min_sum_hessian=None)
        if conflict := self._find_conflict(settings):
            raise InputError(conflict)
        return settings

    def _find_conflict(self, settings: TreeSettings) -> str | None:
        """Return the error message if some params contradict each other."""
        if settings.exact and self.isSet("treeLearner") and settings.tree_learner != "column":
            return (
                f"splitMethod='exact' needs treeLearner='column', not '{settings.tree_learner}'. "
                "Leave treeLearner unset, or use splitMethod='hist'."
            )
        if settings.early_stopping_rounds and not self._value("validationIndicatorCol"):
            return "earlyStoppingRounds needs validation rows. Set validationIndicatorCol."
        if settings.boosting_type == "goss" and settings.subsampling_rate < 1:
            return "boostingType='goss' samples by topRate and otherRate: unset subsamplingRate."
        if settings.boosting_type == "goss" and settings.top_rate + settings.other_rate > 1:
            return "topRate and otherRate must add up to at most 1."
        if settings.boosting_type == "dart" and settings.by_column:
            return "boostingType='dart' does not go with exact splits or treeLearner='column'."
        nodes_sample = settings.feature_subset_strategy not in ("all", "auto")
        trees_sample = settings.feature_fraction < 1 or settings.subsampling_rate < 1
        if settings.is_forest and not (nodes_sample or trees_sample):
            return (
                "boostingType='rf' would grow the same tree again and again. Set subsamplingRate, "
                "featureFraction or featureSubsetStrategy."
            )
        return None


def constrained_settings(params: TreeParams, schema: Schema, width: int) -> TreeSettings:
    """Return a fit's settings, with the features in its constraints resolved to slots."""
    groups = [
        _slots(group, schema, width, "interactionConstraints")
        for group in params._value("interactionConstraints") or []
    ]
    directions = _directions(params._value("monotoneConstraints") or {}, schema, width)
    return replace(
        params._tree_settings(), monotone_constraints=directions, interaction_constraints=groups
    )


def _directions(given: list | dict, schema: Schema, width: int) -> list[tuple[int, int]]:
    """Return (slot, direction) for each feature that has a monotone constraint."""
    if isinstance(given, dict):
        slots = _slots(list(given), schema, width, "monotoneConstraints")
        pairs = list(zip(slots, given.values(), strict=True))
    elif len(given) == width:
        pairs = list(enumerate(given))
    else:
        raise InputError(f"monotoneConstraints has {len(given)} values, for {width} features.")
    monotone = [(slot, direction) for slot, direction in pairs if direction]
    if categorical := {slot for slot, _ in monotone} & set(schema.categorical):
        name = name_of(min(categorical), schema.feature_names)
        raise InputError(f"monotoneConstraints has '{name}', whose categories have no order.")
    return monotone


def _slots(features: list[int | str], schema: Schema, width: int, param: str) -> list[int]:
    slots = list(slots_of(features, schema, param))
    if max(slots, default=0) >= width:
        raise InputError(f"{param} has slot {max(slots)}, but there are {width} features.")
    return slots
