import csv

from pyspark.ml.linalg import Vectors

from spark_hist_boost.cli.io.csv_writer import write_csv
from spark_hist_boost.spark.storage import HadoopPath


def written(spark, rows, tmp_path):
    write_csv(rows, HadoopPath(spark, str(tmp_path / "out.csv")))
    with open(tmp_path / "out.csv", newline="") as file:
        return list(csv.reader(file))


def test_formulas_stay_text(spark, tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "-1+1", "@SUM(1)", "\tx", " =1"]
    harmless = ["-1.5", "-1,5", "-2E-05", "-inf", "-", "a=b", ' say "hi",\nthen \\ ']
    rows = spark.createDataFrame([(text, -2) for text in formulas + harmless], ["=name", "a.b"])
    assert written(spark, rows, tmp_path) == [
        ["'=name", "a.b"],
        *(["'" + text, "-2"] for text in formulas),
        *([text, "-2"] for text in harmless),
    ]


def test_nested_values_become_text(spark, tmp_path):
    rows = spark.createDataFrame([([1, 2], b"\x0f", Vectors.sparse(3, [1], [2.0]))])
    array, binary, vector = written(spark, rows, tmp_path)[1]
    assert (array, binary) == ("[1,2]", "0F")
    assert '"indices":[1],"values":[2.0]' in vector
