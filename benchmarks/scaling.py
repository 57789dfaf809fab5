"""Trees on many hosts: counted messages and bytes, and a projection to a billion rows."""

import argparse
import sys

from benchmarks import projection, workloads
from benchmarks.in_process import InProcess
from benchmarks.report import describe_machine, print_table
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import train
from spark_hist_boost.trees.train.settings import TreeSettings

HOSTS = (4, 8, 16, 32, 64)
LEARNERS = ("data", "voting", "column")
MACHINES = (1, 16, 64, 256)


def traffic_a_tree(data: InProcess, settings: TreeSettings, hosts: int) -> str:
    learner = data.learner(settings)
    transport = LocalTransport(data.rows.flat_map(learner.to_blocks), hosts, hosts)
    traffic = train(learner, learner.strategy, lambda _: transport, data.stats.row_checksum)
    messages, megabytes = max(transport.post.sent.values()), traffic.bytes_moved / hosts / 1e6
    return f"{messages / settings.max_iter:.0f} / {megabytes / settings.max_iter:.2f}"


def count(options: argparse.Namespace) -> None:
    print("For a tree: the most messages that a host sends / the mean MB")
    each = [TreeSettings(max_iter=options.trees, tree_learner=own) for own in LEARNERS]
    for name in options.only:
        data = InProcess(workloads.training_batches(1, name))
        table = [
            [name, hosts, *(traffic_a_tree(data, own, hosts) for own in each)] for hosts in HOSTS
        ]
        print_table(["workload", "hosts", *LEARNERS], table)


def project(options: argparse.Namespace) -> None:
    print(describe_machine())
    data = projection.sample()
    unit = projection.unit_costs(data)
    network = options.latency * 1e-6, options.gigabits * 1e9 / 8
    print(
        f"\nA PROJECTION of {projection.TREES} trees on {projection.ROWS:,} rows, in seconds. "
        f"Assumed: {options.gigabits:g} Gbit/s, and {options.latency:g} µs one way."
    )
    wholes, by_part = [], []
    for cores in options.cores:
        clusters = [projection.Cluster(machines, cores, *network) for machines in MACHINES]
        columns = [projection.project(data, unit, cluster) for cluster in clusters]
        totals = [sum(column.values()) for column in columns]
        wholes += [
            [f"of {cores} cores: workers", *(f"{cluster.workers:,}" for cluster in clusters)],
            ["seconds", *(f"{total:,.1f}" for total in totals)],
            ["speed-up", *(f"{totals[0] / total:.1f}x" for total in totals)],
        ]
        parts = [[part, *(f"{column[part]:,.1f}" for column in columns)] for part in columns[0]]
        by_part.append(([f"machines of {cores} cores", *map(str, MACHINES)], parts))
    print_table(["machines", *map(str, MACHINES)], wholes)
    for header, parts in by_part:
        print_table(header, parts)
    print_table(["measured", "value"], unit.described().items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    commands = parser.add_subparsers()
    counting = commands.add_parser("count", help="count each learner's messages and bytes")
    widths = list(workloads.WIDTH)
    counting.add_argument("--only", nargs="+", choices=widths, default=widths)
    counting.add_argument("--trees", type=int, default=5)
    counting.set_defaults(run=count)
    projecting = commands.add_parser("project", help="project a fit's time (the default)")
    projecting.add_argument("--cores", type=int, nargs="+", default=[8, 16], help="of a machine")
    projecting.add_argument("--gigabits", type=float, default=10, help="a second, for a machine")
    projecting.add_argument("--latency", type=float, default=100, help="microseconds, one way")
    projecting.set_defaults(run=project)
    options = parser.parse_args(sys.argv[1:] or ["project"])
    options.run(options)


if __name__ == "__main__":
    main()
