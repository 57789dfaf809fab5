"""The params that all estimators share, and those of the trees."""

from pyspark.ml.param.shared import HasWeightCol

from spark_hist_boost.cluster.placement import Wishes
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml import checks
from spark_hist_boost.ml.stage_params import StageParams, setting
from spark_hist_boost.trees.settings import TreeSettings

_DEFAULT = TreeSettings()


class ColumnParams(StageParams, HasWeightCol):  # OneVsRest passes weights only to a HasWeightCol
    featuresCol = setting(
        "features", checks.text, "column of vectors or numeric arrays", scoring=True
    )
    featuresCols = setting(
        None,
        checks.column_names,
        "numeric, boolean and string columns, in place of featuresCol",
        scoring=True,
    )
    labelCol = setting("label", checks.text, "column of labels")
    weightCol = setting(None, checks.text, "column of row weights; rows of weight 0 are left out")
    predictionCol = setting(
        "prediction", checks.text, "output column; empty for none", scoring=True
    )


class ClassParams(StageParams):
    rawPredictionCol = setting(
        "rawPrediction", checks.text, "output column of margins; empty for none", scoring=True
    )
    probabilityCol = setting(
        "probability", checks.text, "output column of probabilities; empty for none", scoring=True
    )
    predictedLabelCol = setting(
        "", checks.text, "output column of labels as written; empty for none", scoring=True
    )
    thresholds = setting(
        None,
        checks.thresholds,
        "one for each class: the class with the greatest probability / threshold is predicted",
        scoring=True,
    )

    def _thresholds(self, classes: int) -> list[float] | None:
        thresholds = self._value("thresholds")
        if thresholds is not None and len(thresholds) != classes:
            raise InputError(f"thresholds has {len(thresholds)} values, for {classes} classes.")
        return thresholds


class ExecutionParams(StageParams):
    execution = setting(
        "auto",
        checks.one_of("auto", "jobs", "resident", "driver"),
        "how rounds are carried: auto, jobs, resident or driver",
    )
    numWorkers = setting(
        None, checks.whole(1, 100_000), "shards to train on; by default chosen from rows and slots"
    )
    aggregationDepth = setting(2, checks.whole(1), "depth of treeAggregate")

    def _wishes(self) -> Wishes:
        return Wishes(*map(self._value, ("execution", "numWorkers", "aggregationDepth")))


class TreeParams(ColumnParams, ExecutionParams):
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
    maxLeaves = setting(_DEFAULT.max_leaves, checks.whole(2), "most leaves in a tree")
    maxDepth = setting(_DEFAULT.max_depth, checks.whole(-1), "most splits above a leaf; -1: any")
    maxBins = setting(
        _DEFAULT.max_bins, checks.whole(2, 65535), "most bins for a feature, besides missing values"
    )
    minInstancesPerNode = setting(
        _DEFAULT.min_instances_per_node, checks.whole(1), "fewest rows in a leaf"
    )
    minSumHessian = setting(
        _DEFAULT.min_sum_hessian, checks.at_least_zero, "least sum of hessians in a leaf"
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
        settings = self._as_settings(TreeSettings)
        if settings.exact and self.isSet("treeLearner") and settings.tree_learner != "column":
            raise InputError(
                f"splitMethod='exact' needs treeLearner='column', not '{settings.tree_learner}'. "
                "Leave treeLearner unset, or use splitMethod='hist'."
            )
        return settings
