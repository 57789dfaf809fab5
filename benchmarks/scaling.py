"""What a tree costs each of 4 to 64 hosts in messages and bytes, counted in one process."""

import argparse

from benchmarks import workloads
from benchmarks.in_process import InProcess
from benchmarks.report import print_table
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.trees.train.settings import TreeSettings

HOSTS = (4, 8, 16, 32, 64)
LEARNERS = ("data", "voting", "column")


def traffic_a_tree(data: InProcess, settings: TreeSettings, hosts: int) -> str:
    learner = data.learner(settings)
    transport = LocalTransport(data.rows.flat_map(learner.to_blocks), hosts, hosts)
    traffic = train(learner, learner.strategy, lambda _: transport, data.stats.row_checksum)
    messages, megabytes = max(transport.post.sent.values()), traffic.bytes_moved / hosts / 1e6
    return f"{messages / settings.max_iter:.0f} / {megabytes / settings.max_iter:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads.WIDTH, default=list(workloads.WIDTH))
    parser.add_argument("--trees", type=int, default=5)
    options = parser.parse_args()
    print("For a tree: the most messages that a host sends / the mean MB")
    each = [TreeSettings(max_iter=options.trees, tree_learner=own) for own in LEARNERS]
    for name in options.only:
        data = InProcess(workloads.training_batches(1, name))
        table = [
            [name, hosts, *(traffic_a_tree(data, own, hosts) for own in each)] for hosts in HOSTS
        ]
        print_table(["workload", "hosts", *LEARNERS], table)


if __name__ == "__main__":
    main()
