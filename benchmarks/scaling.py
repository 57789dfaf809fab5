"""Bytes and rounds a tree, for 2 to 64 workers in one process, in each way of merging."""

import argparse
from dataclasses import dataclass, replace
from functools import partial

from spark_hist_boost.trees.train.program import TreeProgram

from benchmarks import workloads
from benchmarks.in_process import InProcess
from benchmarks.report import print_table
from benchmarks.workloads import training_batches
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.collective.roles import Sharing
from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.trees.train.settings import TreeSettings

WORKERS = (2, 4, 8, 16, 32, 64)
MODES = {
    "driver": ("data", False),
    "reduce-scatter": ("data", True),
    "voting": ("voting", False),
    "column": ("column", False),
}
RESIDENT_ROUND_SECONDS = 2e-3  # so that rounds are batched as under `resident`


@dataclass(frozen=True)
class Forced(TreeProgram):
    """Leaves out the size rule."""

    in_tasks: bool

    def sharing(self, workers: int) -> Sharing:
        return Sharing(workers * self.in_tasks)


def transport(blocks: LocalDataset, workers: int, _loss: object) -> LocalTransport:
    local = LocalTransport(blocks, workers)
    local.costs = replace(local.costs, round_seconds=RESIDENT_ROUND_SECONDS)
    return local


def measure(name: str, trees: int) -> list[list[object]]:
    data = InProcess(training_batches(1, name))
    table: list[list[object]] = [[name, workers] for workers in WORKERS]
    for tree_learner, in_tasks in MODES.values():
        settings = TreeSettings(max_iter=trees, tree_learner=tree_learner)
        blocks = data.rows.flat_map(data.learner(settings).to_blocks)
        for workers, row in zip(WORKERS, table, strict=True):
            learner = data.learner(settings)
            program = learner.program
            if not settings.by_column:
                program = Forced(learner.problem, in_tasks)
            route = partial(transport, blocks, workers)
            traffic = train(learner, program, route, data.survey.tally)
            totals = traffic.rounds, traffic.bytes_moved / 1e6, traffic.bytes_to_driver / 1e6
            row.append("{:.0f} / {:.1f} / {:.2f}".format(*(total / trees for total in totals)))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads.WIDTH, default=list(workloads.WIDTH))
    parser.add_argument("--trees", type=int, default=5)
    options = parser.parse_args()
    print("A tree's rounds / MB moved / MB that the driver receives")
    for name in options.only:
        table = measure(name, options.trees)
        print_table(["workload", "workers", *MODES], table)


if __name__ == "__main__":
    main()
