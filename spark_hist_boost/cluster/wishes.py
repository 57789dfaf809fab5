"""Where a fit is to run: the user's params, and the rules that settle what they leave open."""

import math
import os
from dataclasses import dataclass

from spark_hist_boost.cluster.engine import Engine

_DRIVER_CELLS = 2_000_000  # `auto` trains on the driver up to this many cells
# With less of both, a worker's histograms cost more to merge than to build.
_ROWS_A_WORKER, _CELLS_A_WORKER = 100_000, 2_000_000
_RESIDENT_BYTES = 4 << 30  # `auto` holds no more than this in a worker's memory
_JOBS_BYTES = 1 << 30  # of a shard under `jobs`


@dataclass(frozen=True)
class Wishes:
    execution: str
    workers: int | None
    aggregation_depth: int
    on_gpus: bool = False

    def suits_driver(self, cells: int) -> bool:
        is_small = cells <= _DRIVER_CELLS and not self.on_gpus
        return self.execution == "driver" or (self.execution == "auto" and is_small)

    def on_driver(self, workers_matter: bool) -> int:
        """How many threads. Their cost is quadratic, and those beyond the CPUs gain nothing."""
        workers = self.workers or 1
        return workers if workers_matter else min(workers, os.cpu_count() or 1)

    def on_spark(self, engine: Engine, rows: int, cells: int, shard_bytes: int) -> tuple[str, int]:
        """The first transport, and how many shards."""
        slots = engine.usable_slots()
        wanted = math.ceil(max(rows / _ROWS_A_WORKER, cells / _CELLS_A_WORKER))
        workers = self.workers or min(slots, wanted)
        resident_workers = min(workers, slots)
        fits = shard_bytes <= _RESIDENT_BYTES * resident_workers or self.on_gpus
        may_listen = engine.settings.ports and not engine.settings.encrypts_network
        if self.execution == "resident" or (self.execution == "auto" and fits and may_listen):
            return "resident", resident_workers
        return "jobs", max(workers, math.ceil(shard_bytes / _JOBS_BYTES))
