"""A reducer of parameters: one range of each table's keys."""

from collections.abc import Mapping

import numpy as np

from spark_hist_boost.collective.message import Message, under_prefix, with_prefix
from spark_hist_boost.collective.roles import Exchange, Reducer
from spark_hist_boost.ps.tables import COUNTS, KEYS, VALUES, Table, add_rows

# Prefixes that no table can be named.
REPORT = "/report"  # what shards tell the learner, through the servers
_READ = "/read"


class Server(Reducer):
    def __init__(self, tables: Mapping[str, Table], share: int, shares: int) -> None:
        ranges = {name: table.bounds(shares)[share : share + 2] for name, table in tables.items()}
        self._first = {name: first for name, (first, _) in ranges.items()}
        self._rows = {
            name: tables[name].zeros(stop - first) for name, (first, stop) in ranges.items()
        }

    def serve(self, keys: Message) -> Message:
        return keys | {
            f"{name}.{VALUES}": rows.take(keys[f"{name}.{KEYS}"] - self._first[name], axis=0)
            for name, rows in self._rows.items()
        }

    def reduce(self, request: Message, merged: Message) -> Message:
        for name, rows in self._rows.items():
            pushed = under_prefix(name, merged)
            changes = (pushed[VALUES].T / pushed[COUNTS]).T if COUNTS in pushed else pushed[VALUES]
            add_rows(rows, pushed[KEYS] - self._first[name], changes.astype(rows.dtype, copy=False))
        return with_prefix(REPORT, under_prefix(REPORT, merged))

    def consult(self, part: Message) -> Message:
        reply = {f"{name}.{VALUES}": self._rows[name].copy() for name in under_prefix(_READ, part)}
        for name, rows in self._rows.items():
            if f"{name}.{VALUES}" in part:
                rows[:] = part[f"{name}.{VALUES}"]
        return reply


def write_tables(exchange: Exchange, values: Mapping[str, np.ndarray]) -> None:
    exchange.consult({f"{name}.{VALUES}": array for name, array in values.items()})


def read_tables(exchange: Exchange, *names: str) -> dict[str, np.ndarray]:
    reply = exchange.consult(with_prefix(_READ, dict.fromkeys(names, np.empty(0))))
    return {name: reply[f"{name}.{VALUES}"] for name in names}
