from spark_hist_boost.cli.holdout import is_held_out


def held_out_ids(rows):
    marked = rows.select("id", is_held_out(rows).alias("held"))
    return sorted(row.id for row in marked.where("held").collect())


def test_a_fifth_is_held_out_however_the_rows_lie(spark):
    rows = spark.range(2000).selectExpr("id", "map('k', id % 7) as tags")
    held = held_out_ids(rows)
    assert 340 < len(held) < 460
    rearranged = rows.repartition(5).selectExpr("tags", "cast(id as double) as id")
    assert held_out_ids(rearranged) == held


def test_copies_of_a_row_are_shared_out(spark):
    assert held_out_ids(spark.range(30).selectExpr("id % 3 as id")) == [0, 0, 1, 1, 2, 2]
