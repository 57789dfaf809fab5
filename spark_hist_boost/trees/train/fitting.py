"""From rows to a tree learner, wherever the rows lie: stats, then bins, then the learner.

`ml/tree_estimator.py` takes these steps on Spark. Without Spark, a whole fit is:

    data = TrainingSet(rows, Schema(), ClassWeights, settings.max_bins)  # of a LocalDataset
    learner = data.learner(settings)
    learner.train(lambda _: LocalTransport(rows.flat_map(learner.to_blocks)))
"""

from collections.abc import Sequence

from spark_hist_boost.data.binning import Bins, find_bins
from spark_hist_boost.data.dataset import Dataset
from spark_hist_boost.data.labels import ClassWeights, LabelMean
from spark_hist_boost.data.stats import Profiler, Schema, StatsCollector
from spark_hist_boost.losses.metrics import Metric
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.objective import Objective
from spark_hist_boost.trees.train.settings import TreeSettings
from spark_hist_boost.trees.train.validation import Validation


class TrainingSet:
    """Rows with their stats and bins, for any number of fits with the same `max_bins`.

    Making one takes a pass over the rows, and raises `InputError` if they cannot be trained on.
    """

    def __init__(
        self,
        rows: Dataset,
        schema: Schema,
        label_summary: type[LabelMean] | type[ClassWeights],
        max_bins: int,
    ) -> None:
        collector = StatsCollector(schema, label_summary, Profiler(schema.categorical, max_bins))
        self.stats = collector.conclude(rows.aggregate(collector))
        self._rows, self._schema = rows, schema
        self._bins: dict[tuple, Bins] = {}

    def bins(self, settings: TreeSettings) -> Bins:
        """Return the bins for these settings. Finding new ones may take further passes."""
        limits = settings.max_bins, settings.min_instances_per_node, settings.category_smoothing
        key, exact = (*limits, settings.exact), settings.exact
        if key not in self._bins:
            self._bins[key] = find_bins(self._rows, self.stats, self._schema, *limits, exact=exact)
        return self._bins[key]

    def learner(
        self,
        settings: TreeSettings,
        objective: Objective | None = None,
        metrics: Sequence[Metric] = (),
    ) -> TreeLearner:
        """Return a new learner. The default objective is the log loss of the rows' classes."""
        if objective is None:
            classes = sorted(self.stats.labels.by_label)
            objective = Objective.of_classes(classes, (), self._rows, self.stats)
        validation = Validation.of(list(metrics), self.stats, self._schema, objective.labels)
        return TreeLearner(settings, self.stats, self.bins(settings), objective, validation)
