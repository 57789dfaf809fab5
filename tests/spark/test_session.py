import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.sql import functions as sql

from spark_hist_boost.spark import monitor
from spark_hist_boost.spark.background import BackgroundJob
from spark_hist_boost.spark.growth import _hold_slot
from spark_hist_boost.spark.session import ClassicRunner, pack
from tests.spark.faults import eventually


@pytest.mark.parametrize("declared", [11, 0])
def test_cells_of_many_partitions_are_merged_in_order_before_they_reach_the_driver(spark, declared):
    pickles = sql.array(*(sql.lit(pack(f"{n} ")) for n in range(11)))
    cells = spark.range(0, 11, 1, 11).where("id != 3").select(pickles[sql.col("id")])
    with ClassicRunner(spark, 2) as runner:
        merged = runner.merge_cells(cells, "({}{})".format, declared)
    assert merged == "(((((((0 1 )2 )4 )5 )6 )7 )((8 9 )10 ))"


def test_no_cells_merge_to_none(spark):
    cells = spark.range(0, 0, 1, 1).select(sql.lit(b""))
    with ClassicRunner(spark, 2) as runner:
        assert runner.merge_cells(cells, operator.add, 1) is None


@pytest.mark.slow
def test_a_job_that_finds_every_slot_busy_says_so(spark, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "_POLL_SECONDS", 0.1)
    with ClassicRunner(spark, 2) as runner, ThreadPoolExecutor() as threads:
        hog = BackgroundJob(runner, spark.range(0, 2, 1, 2), _hold_slot)
        try:
            assert eventually(spark.sparkContext.statusTracker().getActiveStageIds)
            waiting = threads.submit(runner.run, spark.range(3).collect)
            assert eventually(lambda: "a task slot: none is free" in caplog.text)
        finally:
            hog.stop()
        assert len(waiting.result()) == 3
