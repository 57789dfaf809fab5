from spark_hist_boost.cli.holdout import LOTS, draw_queries, draw_rows


def held_out_ids(rows, name="id"):
    marked = rows.select(name, draw_rows(rows).is_held_out.alias("held"))
    return sorted(row[name] for row in marked.where("held").collect())


def test_a_fifth_is_held_out_however_the_rows_lie(spark):
    rows = spark.range(2000).selectExpr("id", "map('k', id % 7) as tags")
    held = held_out_ids(rows)
    assert 340 < len(held) < 460
    rearranged = rows.repartition(5).selectExpr("tags", "null", "cast(id as double) as z")
    assert held_out_ids(rearranged, "z") == held


def test_copies_of_a_row_are_shared_out(spark):
    assert held_out_ids(spark.range(30).selectExpr("id % 3 as id")) == [0, 0, 1, 1, 2, 2]


def test_a_query_stays_whole_and_its_lot_is_a_second_draw(spark):
    rows = spark.range(6000).selectExpr("id % 2000 as query")
    held, lot = draw_queries(rows.query)
    drawn = (
        rows.select("query", held.alias("held"), (lot / LOTS).alias("lot")).distinct().toPandas()
    )
    assert len(drawn) == 2000
    assert drawn.groupby("held").lot.mean().between(0.45, 0.55).all()
