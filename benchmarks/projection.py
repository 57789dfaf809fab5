"""A projection, from costs that are measured here, of a fit of `dense` on many machines.

The fit has as many workers as it wants, up to one on each core, spread evenly over the machines.
The cached rows lie in one even partition a worker. The fit's time is taken as the sum of parts that
do not overlap:

rows         all that grows with the rows: the slope between two real Spark fits
fixed        the rest of those fits
look-ahead   the rows' work on splits that a tree does not take
leader       the CPU time of a host's leader in a real fit of 16 hosts over loopback, with the
             batches planned as on the cluster. Its collectives are scaled to the cluster's steps
network      an assumed latency for each step, and bandwidth for every histogram at full width
summaries    merging the partitions' sketches, in two levels
tasks        the CPU time of Spark's scheduler, and the driver's for joining and all-gathering
rounds       the driver's CPU time to ask every task, and merge the answers
"""

import math
import pickle
import timeit
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import CORES, workloads
from benchmarks.frames import cached_vectors
from benchmarks.in_process import InProcess
from benchmarks.session import local_spark
from benchmarks.tcp_hosts import TimedLeader, driver_seconds
from spark_hist_boost import HistBoostClassifier
from spark_hist_boost.collective.roles import ROW_CHECKSUM, SENT, Costs
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.stats import Profiler, Schema, StatsCollector
from spark_hist_boost.spark.placement import ExecutionConfig
from spark_hist_boost.trees.hist.pool import BIN_BYTES
from spark_hist_boost.trees.parallel import strategy
from spark_hist_boost.trees.train.grower import Grower
from spark_hist_boost.trees.train.learner import iterations_a_round
from spark_hist_boost.trees.train.problem import Problem
from spark_hist_boost.trees.train.settings import TreeSettings

ROWS, TREES = 10**9, 100
_REAL_HOSTS, _REAL_TREES, _REAL_SCALE = 16, 12, 0.125
_SMALL_SCALE = 0.1
_ALLGATHERS, _LINE_BYTES = 4, 80  # A task's four lines have this many bytes together.
_SCHEDULER_THREADS = ("dag-scheduler", "dispatcher")


class Cluster(NamedTuple):
    """The machines that are assumed."""

    machines: int
    cores: int
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second, each way

    @property
    def workers(self) -> int:
        """The number that a fit takes, unless `numWorkers` is set."""
        config = ExecutionConfig("auto", None, 2)
        wanted = config.wanted_workers(ROWS, ROWS * workloads.WIDTH["dense"])
        return min(wanted, self.machines * self.cores)


@dataclass(frozen=True)
class UnitCosts:
    """The costs that do not depend on the cluster. Times are in seconds."""

    row: float  # of one core, for the whole fit
    fixed: float
    tasks_a_worker: float  # Spark's tasks in a fit
    scheduling: float  # for a task
    joining: float  # for a task
    asking: float  # for a task in a round
    summary: float  # to unpickle and merge one
    summary_bytes: int

    def described(self) -> dict[str, str]:
        return {
            "a row, on one core": f"{self.row * 1e6:.1f} µs",
            "Spark's tasks for each worker": f"{self.tasks_a_worker:.1f}",
            "scheduling a task": f"{self.scheduling * 1e3:.2f} ms",
            "admitting a task": f"{self.joining * 1e3:.2f} ms",
            "asking a task in a round": f"{self.asking * 1e6:.0f} µs",
            "merging a sketch": f"{self.summary * 1e3:.1f} ms, {self.summary_bytes / 1e6:.1f} MB",
        }


@dataclass
class TreeCosts:
    """What a tree costs a host's leader."""

    leader: float  # CPU seconds
    steps: float
    histogram_bytes: float
    wasted: float  # the rows that look-ahead adds to histograms in vain, over the needed ones


def sample() -> InProcess:
    return InProcess(workloads.training_batches(_REAL_SCALE, "dense"))


def unit_costs(data: InProcess) -> UnitCosts:
    collector = StatsCollector(Schema(), ClassWeights, Profiler((), TreeSettings().max_bins))
    packed = pickle.dumps(data.stats)
    merges = timeit.repeat(lambda: collector.merge(pickle.loads(packed), data.stats), number=1)
    request = {strategy.COUNT: np.array(1)}
    answer = {SENT: np.array(0), ROW_CHECKSUM: np.zeros(2, np.uint64)}
    on_driver = driver_seconds(data.learner(TreeSettings()).strategy, request, answer)
    costs = UnitCosts(*_spark_fits(), _scheduling(), *on_driver, np.median(merges), len(packed))
    local_spark().stop()
    return costs


def tree_costs(data: InProcess, cluster: Cluster) -> TreeCosts:
    """Grow real trees on 16 hosts, of which the first has all of a machine's workers."""
    more_steps = math.log2(cluster.machines) / math.log2(_REAL_HOSTS)
    smaller_children: list[np.ndarray] = []  # their rows, in the needed and the wasted builds
    builds = []

    class PlannedForCluster(Grower):
        def __init__(self, problem: Problem, costs: Costs, pool_bytes: int) -> None:
            costs = replace(costs, round_seconds=costs.round_seconds * more_steps)
            super().__init__(problem, costs, pool_bytes)
            more_rows = (ROWS / cluster.workers) / (problem.rows / costs.workers)
            row_seconds = self.cost_model.row_seconds * more_rows
            self.cost_model = self.cost_model._replace(row_seconds=row_seconds)

        def reset(self, bounds: Any) -> None:
            split = self.nodes[self.nodes["child"] > 0]
            if len(split):
                rows = np.minimum(split["left_count"], split["count"] - split["left_count"])
                smaller_children.append(np.bincount(1 - split["taken"], rows, 2))
                builds.append(1 + len(split))
            super().reset(bounds)

    learner = data.learner(TreeSettings(max_iter=_REAL_TREES))
    sizes = [math.ceil(cluster.workers / cluster.machines), *[1] * (_REAL_HOSTS - 1)]
    hosts = TimedLeader(data.rows.flat_map(learner.to_blocks), sizes)
    every_tree = {strategy.COUNT: np.array(1 + _REAL_TREES)}
    with closing(hosts), mock.patch.object(strategy, "Grower", PlannedForCluster):
        seconds, in_network = hosts.time(learner.strategy, learner.snapshot(), every_tree)
    needed, wasted = np.mean(smaller_children, axis=0)
    return TreeCosts(
        leader=(seconds + (more_steps - 1) * in_network) / _REAL_TREES,
        steps=more_steps * hosts.messages[0] / _REAL_TREES,
        histogram_bytes=float(np.mean(builds)) * learner.problem.layout.dense_bins * BIN_BYTES,
        wasted=wasted / (learner.problem.rows + needed),
    )


def project(data: InProcess, unit: UnitCosts, cluster: Cluster) -> dict[str, float]:
    """Return the seconds of each part of the fit."""
    tree = tree_costs(data, cluster) if cluster.machines > 1 else TreeCosts(0, 0, 0, 0)
    workers, rows = cluster.workers, ROWS * unit.row / cluster.workers
    merges = workers if workers <= 8 else 2 * math.sqrt(workers)
    a_task = unit.tasks_a_worker * unit.scheduling + unit.joining + (_ALLGATHERS + 1) * unit.asking
    return {
        "rows": rows,
        "fixed": unit.fixed,
        "look-ahead": rows * tree.wasted,
        "leader": TREES * tree.leader,
        "network": TREES
        * (tree.steps * cluster.latency + tree.histogram_bytes / cluster.bandwidth),
        "summaries": merges * (unit.summary + unit.summary_bytes / cluster.bandwidth),
        "tasks": workers * a_task + workers**2 * _LINE_BYTES / cluster.bandwidth,
        "rounds": _rounds(data, workers) * (workers * unit.asking + 2 * cluster.latency),
    }


def _rounds(data: InProcess, workers: int) -> int:
    problem, rounds, done = replace(data.learner(TreeSettings()).problem, rows=ROWS), 1, 0
    while done < TREES:
        rounds, done = rounds + 1, done + iterations_a_round(problem, workers, done)
    return rounds


def _spark_fits() -> tuple[float, float, float]:
    """Return a core's seconds for a row, the fixed seconds, and the tasks for each worker."""
    context, scales = local_spark().sparkContext, (_SMALL_SCALE, 1)
    frames = [cached_vectors(workloads.training_folder(scale)) for scale in scales]
    estimator = HistBoostClassifier(maxIter=TREES, execution="resident", numWorkers=CORES)
    for frame in frames:  # These fits warm up the JVM and the Python workers.
        estimator.fit(frame, {estimator.maxIter: 3})
    context.setJobGroup("timed", "")
    small, large = (timeit.timeit(partial(estimator.fit, frame), number=1) for frame in frames)
    few, many = map(workloads.training_rows, scales)
    slope, tracker = (large - small) / (many - few), context.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup("timed")))
    stages = filter(None, map(tracker.getStageInfo, {n for job in jobs for n in job.stageIds}))
    tasks = sum(stage.numCompletedTasks for stage in stages)
    return slope * CORES, small - slope * few, tasks / len(frames) / CORES


def _scheduling() -> float:
    """Return the CPU seconds that the threads of Spark's scheduler spend on an empty task."""
    spark, tasks = local_spark(), 2000
    jvm: Any = spark._jvm
    clocks = jvm.java.lang.management.ManagementFactory.getThreadMXBean()

    def seconds() -> float:
        threads = jvm.java.lang.Thread.getAllStackTraces().keySet().toArray()
        ours = (thread for thread in threads if thread.getName().startswith(_SCHEDULER_THREADS))
        return sum(clocks.getThreadCpuTime(thread.getId()) for thread in ours) / 1e9

    for _ in range(2):  # The first job warms up the JVM.
        before = seconds()
        spark.range(0, tasks, 1, tasks).write.format("noop").mode("overwrite").save()
    return (seconds() - before) / tasks
