"""A fit's rows on Spark: read once, passed over, and placed as blocks where the shards will be."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

from pyspark.sql import DataFrame

from spark_hist_boost.cluster.cached_rows import CachedRows, persisted
from spark_hist_boost.cluster.classic import ClassicEngine
from spark_hist_boost.cluster.connect import ConnectEngine
from spark_hist_boost.cluster.dataset import Batches, SparkDataset
from spark_hist_boost.cluster.resident import launch_tasks
from spark_hist_boost.cluster.route import SparkRoute
from spark_hist_boost.cluster.versions import is_connect
from spark_hist_boost.cluster.wishes import Wishes
from spark_hist_boost.collective.local import LocalTransport
from spark_hist_boost.collective.loop import Route
from spark_hist_boost.data.dataset import LocalDataset, SharedSummariser, Summariser, Summary
from spark_hist_boost.errors import InputError

_IMBALANCE = 1.15  # the largest partition against the mean, past which a shuffle pays

ToBlocks = Callable[[Any], Iterable]


class _Plan(NamedTuple):
    transport: str  # the first
    shards: int
    in_place: bool  # whether each partition becomes a shard, with no shuffle


class Placement:
    """One fit's use of Spark. `close` releases all that it cached."""

    _rows: CachedRows  # from `read` on
    _cells: int  # from `size_for` on

    def __init__(self, source: DataFrame, wishes: Wishes, *, reused: bool = False) -> None:
        """If it is `reused` by several fits, the rows and the blocks are kept for all of them."""
        spark = source.sparkSession
        if is_connect(spark) and wishes.execution == "resident":
            raise InputError(
                "execution='resident' needs a port on the driver, which Spark Connect does not "
                "have. Use 'auto' or 'jobs'."
            )
        kind = ConnectEngine if is_connect(spark) else ClassicEngine
        self._engine = kind(spark, wishes.aggregation_depth)
        self._source = SparkDataset(source, self._engine)
        self._wishes, self._reused = wishes, reused
        self._collected: LocalDataset | None = None

    def close(self) -> None:
        self._engine.close()

    def read(
        self, read: Callable[[Batches], Iterable], summariser: Summariser[Summary]
    ) -> Summary | None:
        """The first step, which is taken once."""
        self._rows = CachedRows(self._source, read, summariser)
        return self._rows.summary

    def aggregate(self, summariser: Summariser[Summary]) -> Summary | None:
        """A further pass over the rows."""
        if self._collected is not None:
            return self._collected.aggregate(summariser)
        return self._rows.pass_over(lambda rows: rows.aggregate(summariser))

    def in_shares(self, summariser: SharedSummariser) -> list:
        if self._collected is not None:
            return self._collected.in_shares(summariser)
        shares = self._engine.usable_slots()
        return self._rows.pass_over(lambda rows: rows.in_shares(summariser, shares))

    def size_for(self, cells: int) -> None:
        """The work of one pass: the stored values times the outputs. Little goes to the driver."""
        self._cells = cells
        if self._wishes.suits_driver(cells):
            self._collected = self._rows.collect()

    def starts_with_jobs(self, shard_bytes: int) -> bool:
        """Whether `route` will, for the same bytes."""
        return self._collected is None and self._plan(shard_bytes, False).transport == "jobs"

    def route(
        self, to_blocks: ToBlocks, shard_bytes: int, *, needs_dealing: bool, workers_matter: bool
    ) -> Route:
        """Turn the rows into blocks. `shard_bytes` is the memory that all shards need together.

        Without `needs_dealing`, a shard may keep the blocks of the partition at hand.
        `workers_matter` says that another number of them changes the model by more than rounding.
        """
        if self._collected is None:
            return self._spark_route(to_blocks, self._plan(shard_bytes, needs_dealing))
        blocks = self._collected.flat_map(to_blocks)
        self._collected = self._collected if self._reused else None
        threads = self._wishes.on_driver(workers_matter)
        return lambda _loss: LocalTransport(blocks, threads)

    def _plan(self, shard_bytes: int, needs_dealing: bool) -> _Plan:
        sizes = self._rows.sizes
        work = int(sizes.sum()), self._cells, shard_bytes
        transport, shards = self._wishes.on_spark(self._engine, *work)
        balanced = len(sizes) == shards and sizes.max() <= _IMBALANCE * sizes.mean()
        return _Plan(transport, shards, in_place=balanced and not (needs_dealing and shards > 1))

    def _spark_route(self, to_blocks: ToBlocks, plan: _Plan) -> Route:
        placed = cache(partial(self._rows.pass_over, partial(self._place, to_blocks, plan)))
        if plan.in_place and plan.transport == "resident" and not self._reused:
            shortcut = partial(launch_tasks, self._engine, self._rows.frame, to_blocks)
            return SparkRoute(self._engine, placed, shortcut, plan.shards, plan.transport)
        placed()
        return SparkRoute(self._engine, placed, None, plan.shards, plan.transport)

    def _place(self, to_blocks: ToBlocks, plan: _Plan, rows: SparkDataset) -> SparkDataset:
        blocks = rows.flat_map(to_blocks) if plan.in_place else rows.deal(to_blocks, plan.shards)
        persisted(blocks).fill_cache()
        if not self._reused:
            rows.frame.unpersist()
        return blocks
