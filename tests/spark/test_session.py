import operator

import pytest
from pyspark.sql import functions as sql

from spark_hist_boost.spark.session import ClassicRunner, pack


@pytest.mark.parametrize("declared", [11, 0])
def test_cells_of_many_partitions_are_merged_in_order_before_they_reach_the_driver(spark, declared):
    pickles = sql.array(*(sql.lit(pack(f"{n} ")) for n in range(11)))
    cells = spark.range(0, 11, 1, 11).where("id != 3").select(pickles[sql.col("id")])
    merged = ClassicRunner(spark, 2).merge_cells(cells, "({}{})".format, declared)
    assert merged == "(((((((0 1 )2 )4 )5 )6 )7 )((8 9 )10 ))"


def test_no_cells_merge_to_none(spark):
    cells = spark.range(0, 0, 1, 1).select(sql.lit(b""))
    assert ClassicRunner(spark, 2).merge_cells(cells, operator.add, 1) is None
