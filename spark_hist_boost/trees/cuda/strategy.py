"""Puts a fit's shards on GPUs, where its settings allow that.

The driver needs neither a GPU nor the `cuda` extra, so only tasks import the kernels.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from spark_hist_boost.collective.roles import ParallelStrategy, Store
from spark_hist_boost.data.binning import Bins
from spark_hist_boost.data.blocks import ArrayBlock
from spark_hist_boost.data.features import Features
from spark_hist_boost.errors import FitError
from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.regression import RegressionLoss
from spark_hist_boost.progress import logger
from spark_hist_boost.trees.parallel.data import joined_rows
from spark_hist_boost.trees.parallel.strategy import TreeStrategy
from spark_hist_boost.trees.train.learner import TreeLearner
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.shard import TreeShard, lay_out_state

_UNDER_JOBS = "under execution='jobs', nothing stays on a GPU from one round to the next"

FindGpu = Callable[[], str | None]  # called in a task: the address that Spark assigned to it


def move_to_gpu(learner: TreeLearner, find_gpu: FindGpu, *, under_jobs: bool = False) -> None:
    """Make the learner bin and train on GPUs, or else warn why it stays on the CPU."""
    if reason := next(_obstacles(learner.problem, under_jobs), None):
        _stay_on_cpu(reason)
        return
    learner.strategy = GpuStrategy(learner.problem, find_gpu)
    learner.to_blocks = partial(learner.to_blocks, dense_bins=partial(_dense_bins, find_gpu))


def _obstacles(problem: Problem, under_jobs: bool) -> Iterator[str]:
    settings = problem.settings
    if under_jobs:
        yield _UNDER_JOBS
    if settings.by_column or settings.votes:
        yield "only treeLearner='data' with splitMethod='hist' runs on a GPU"
    if settings.boosting_type != "gbdt":
        yield f"boostingType='{settings.boosting_type}' does not run on a GPU"
    if not isinstance(problem.loss, RegressionLoss | LogisticLoss | SoftmaxLoss):
        yield "ranking, survival, several outputs and losses in Python do not run on a GPU"
    if problem.layout.has_sparse:
        yield "wide sparse features do not run on a GPU"


def _stay_on_cpu(reason: str) -> None:
    logger.warning("Training on the CPU, with the same model: %s", reason)


@dataclass(frozen=True)
class GpuStrategy(TreeStrategy):
    """The data-parallel strategy, with a `GpuShard` for each worker."""

    find_gpu: FindGpu

    def lay_out(self, blocks: Iterable[ArrayBlock], store: Store) -> None:
        by_row = joined_rows(self.problem, blocks, store.arena).by_row
        store["bins"] = by_row.pop("bins")
        lay_out_state(self.problem, by_row, store)

    def shard(self, store: Store) -> TreeShard:
        return _with_cuda("shard").GpuShard(self.problem, store, self.find_gpu())

    def for_short_tasks(self) -> ParallelStrategy:
        """Return the CPU's strategy, for a fit that falls back to `jobs`."""
        _stay_on_cpu(_UNDER_JOBS)
        return TreeStrategy(self.problem)


def _dense_bins(
    find_gpu: FindGpu, bins: Bins, features: Features
) -> Iterator[tuple[slice, np.ndarray]]:
    return _with_cuda("binning").dense_bins(find_gpu(), bins, features)


def _with_cuda(module: str) -> ModuleType:
    if not find_spec("numba_cuda"):
        raise FitError(
            "device='cuda' needs numba-cuda on every worker: pip install 'spark-hist-boost[cuda]'."
        )
    return import_module(f"{__package__}.{module}")
