"""The `jobs` transport: a round is `broadcast`, a pandas UDF and `treeAggregate`.

It needs no port and no free slots, so it runs on any cluster. Most jobs do not carry the blocks:
a task lands where its partition is cached, and finds its shard in the executor's scratch files.
Partitions that do not are rebuilt from their blocks by a second job, within the same round.
"""

import uuid
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from spark_hist_boost.cluster.dataset import CELL, ROWS, SparkDataset, merge_cells
from spark_hist_boost.cluster.failures import SPARK_ERRORS, as_loss
from spark_hist_boost.cluster.jobs_task import Call, Reply, answer_call
from spark_hist_boost.cluster.scratch import sweep
from spark_hist_boost.cluster.settings import ClusterSettings
from spark_hist_boost.rounds.message import Message, size_of
from spark_hist_boost.rounds.roles import Costs, Program, Snapshot


class JobsTransport:
    name = "jobs"

    def __init__(self, blocks: SparkDataset, partitions: int, settings: ClusterSettings) -> None:
        self._blocks, self._spark = blocks, blocks.frame.sparkSession
        self._without_cells = blocks.frame.select(ROWS)
        self._everyone = frozenset(range(partitions))
        self._fit_id = None if settings.encrypts_disk else uuid.uuid4().hex
        self._has_scratch = False
        answer_bytes = min(settings.max_result_bytes // (2 * partitions), 64 << 20)
        self.costs = Costs(round_seconds=0.15, workers=partitions, answer_bytes=answer_bytes)
        self.bytes_moved = 0

    def start(self, program: Program, snapshot: Snapshot) -> None:
        self._program, self._snapshot = program, snapshot

    def gather(self, request: Message) -> Message:
        call = Call(self._fit_id, self._program, request)
        reply = Reply(missed=self._everyone)
        if self._has_scratch:
            reply = self._run(call, self._without_cells)
        if missed := reply.missed:
            self._has_scratch = self._fit_id is not None
            cells = self._blocks.frame.select(CELL).where(sql.spark_partition_id().isin(*missed))
            rebuilt = self._run(replace(call, rebuilding=missed, snapshot=self._snapshot()), cells)
            reply = rebuilt.merged(reply, self._program)
        assert reply.answer is not None
        return reply.answer

    def close(self) -> None:
        if self._has_scratch and self._fit_id:
            sweep(self._fit_id, self._without_cells)

    def _run(self, call: Call, frame: DataFrame) -> Reply:
        shared = self._spark.sparkContext.broadcast(call)
        try:
            replies = frame.mapInPandas(
                lambda part: answer_call(shared.value, part), f"{CELL} binary"
            )
            merge = partial(Reply.merged, program=self._program)
            reply = merge_cells(replies, merge, self._blocks.depth)
        except SPARK_ERRORS as error:
            raise as_loss(error) from None
        finally:
            shared.destroy()
        sent = size_of(call.request) + size_of(call.snapshot or {})
        self.bytes_moved += sent * len(call.rebuilding or self._everyone) + reply.bytes_sent
        return reply
