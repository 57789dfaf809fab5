"""Bytes and rounds a tree, for 2 to 64 workers in one process, in each way of merging."""

import argparse
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.frames import sparse_vectors
from benchmarks.report import print_table
from spark_hist_boost.data.binning import find_bins
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.labels import ClassWeights
from spark_hist_boost.data.profile import Profiler
from spark_hist_boost.data.rows import read_rows
from spark_hist_boost.data.survey import Schema, Surveyor
from spark_hist_boost.rounds.local import LocalTransport
from spark_hist_boost.rounds.loop import train
from spark_hist_boost.rounds.roles import Sharing
from spark_hist_boost.trees.learner import TreeLearner
from spark_hist_boost.trees.program import TreeProgram
from spark_hist_boost.trees.settings import TreeSettings
from spark_hist_boost.trees.targets import Target

WORKERS = (2, 4, 8, 16, 32, 64)
MODES = {"driver": ("data", False), "reduce-scatter": ("data", True), "voting": ("voting", False)}
RESIDENT_ROUND_SECONDS = 2e-3  # so that rounds are batched as under `resident`


@dataclass(frozen=True)
class Forced(TreeProgram):
    """Leaves out the size rule."""

    in_tasks: bool

    def sharing(self, workers: int) -> Sharing:
        return Sharing(workers * self.in_tasks)


def read(name: str) -> LocalDataset:
    batches = pq.read_table(workloads.training_folder(1, name)).to_batches()
    rows: list[pa.RecordBatch] = (
        batches if name == "dense" else list(sparse_vectors(workloads.WIDTH[name], batches))
    )
    return LocalDataset(list(read_rows(rows)))


def transport(blocks: LocalDataset, workers: int, _loss: object) -> LocalTransport:
    local = LocalTransport(blocks, workers)
    local.costs = replace(local.costs, round_seconds=RESIDENT_ROUND_SECONDS)
    return local


def measure(name: str, settings: TreeSettings) -> list[list[object]]:
    dataset, surveyor = (
        read(name),
        Surveyor(Schema(), ClassWeights, Profiler((), settings.max_bins)),
    )
    survey = surveyor.conclude(dataset.aggregate(surveyor))
    limits = settings.max_bins, settings.min_instances_per_node, settings.category_smoothing
    bins, target = find_bins(dataset, survey, Schema(), *limits), Target.of(survey.labels)
    blocks = dataset.flat_map(TreeLearner(settings, survey, bins, target).to_blocks)
    table = []
    for workers in WORKERS:
        row: list[object] = [name, workers]
        for tree_learner, in_tasks in MODES.values():
            learner = TreeLearner(
                replace(settings, tree_learner=tree_learner), survey, bins, target
            )
            program = Forced(learner.program.problem, in_tasks)
            traffic = train(learner, program, partial(transport, blocks, workers), survey.tally)
            totals = traffic.rounds, traffic.bytes_moved / 1e6, traffic.bytes_to_driver / 1e6
            row.append("{:.0f} / {:.0f} / {:.2f}".format(*(t / settings.max_iter for t in totals)))
        table.append(row)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads.WIDTH, default=list(workloads.WIDTH))
    parser.add_argument("--trees", type=int, default=5)
    options = parser.parse_args()
    print("A tree's rounds / MB moved / MB that the driver receives")
    for name in options.only:
        table = measure(name, TreeSettings(max_iter=options.trees))
        print_table(["workload", "workers", *MODES], table)


if __name__ == "__main__":
    main()
