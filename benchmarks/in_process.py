"""A workload, read and binned without Spark."""

import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.frames import sparse_vectors
from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.profile import Profiler
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.survey import Schema, Surveyor
from spark_hist_boost.trees.learner import TreeLearner
from spark_hist_boost.trees.settings import TreeSettings
from spark_hist_boost.trees.targets import Target

_DEFAULT = TreeSettings()


class InProcess:
    """The bins are those of the default settings."""

    def __init__(self, name: str, scale: float = 1) -> None:
        batches = pq.read_table(workloads.training_folder(scale, name)).to_batches()
        vectors = batches if name == "dense" else sparse_vectors(workloads.WIDTH[name], batches)
        self.rows = LocalDataset(list(read_rows(vectors)))
        surveyor = Surveyor(Schema(), ClassWeights, Profiler((), _DEFAULT.max_bins))
        self.survey = surveyor.conclude(self.rows.aggregate(surveyor))
        limits = _DEFAULT.max_bins, _DEFAULT.min_instances_per_node, _DEFAULT.category_smoothing
        self._bins = find_bins(self.rows, self.survey, Schema(), *limits)

    def learner(self, settings: TreeSettings) -> TreeLearner:
        target = Target.of_classes([0.0, 1.0], (), self.rows, self.survey)
        return TreeLearner(settings, self.survey, self._bins, target)
