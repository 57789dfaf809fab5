"""The recipe that transports ship to workers, for any algorithm that fetches and pushes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from spark_hist_boost.collective.message import Message, add_into, under_prefix, with_prefix
from spark_hist_boost.collective.roles import Program, Sharing, Store
from spark_hist_boost.servers.server import REPORT, Server
from spark_hist_boost.servers.shard import ERROR, Algorithm, StepShard
from spark_hist_boost.servers.tables import KEYS, VALUES, Table, cut_rows, merge_rows

WHOLE_SHARD = 1 << 62  # as a batch size


@dataclass(frozen=True)
class ServerProgram(Program):
    algorithm: Algorithm
    tables: Mapping[str, Table]
    batch_size: int
    servers: int | None  # by default one in each task, or one on the driver
    may_live_in_tasks: bool = True

    def lay_out(self, blocks: Iterable, store: Store) -> None:
        self.algorithm.lay_out(blocks, store)

    def shard(self, store: Store) -> StepShard:
        return StepShard(self.algorithm, self.tables, self.batch_size, store)

    def sharing(self, workers: int) -> Sharing:
        return Sharing((self.servers or workers) * self.may_live_in_tasks, self.servers or 1)

    def owner(self, share: int, shares: int) -> Server:
        return Server(self.tables, share, shares)

    @staticmethod
    def merge(total: Message, other: Message) -> Message:
        merged = {}
        for each in (other, total):  # the first worker's error is the one to tell
            if ERROR in each:
                merged[ERROR] = each.pop(ERROR)
        reports = (under_prefix(REPORT, each) for each in (total, other))
        merged |= with_prefix(REPORT, add_into(*reports))
        for table in [name.removesuffix(f".{KEYS}") for name in total if name.endswith(f".{KEYS}")]:
            rows = merge_rows(under_prefix(table, total), under_prefix(table, other))
            merged |= with_prefix(table, rows)
        return merged

    def cut(self, request: Message, message: Message, shares: int) -> list[Message]:
        """What is of no table goes to all."""
        rest = {name: a for name, a in message.items() if name.split(".")[0] not in self.tables}
        parts = [{name: array.copy() for name, array in rest.items()} for _ in range(shares)]
        for name, table in self.tables.items():
            own = cut_rows(table, under_prefix(name, message), shares)
            for part, rows in zip(parts, own, strict=True):
                part |= with_prefix(name, rows)
        return parts

    def combine(self, results: list[Message]) -> Message:
        """Tables that were read are joined. All servers have the same report."""
        read = [name for name in results[0] if name.endswith(f".{VALUES}") and len(results) > 1]
        return results[0] | {
            name: np.concatenate([each[name] for each in results]) for name in read
        }
