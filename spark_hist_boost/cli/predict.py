"""The predict job: score a file with a saved model, and write its rows with the predictions."""

from collections.abc import Sequence
from typing import Any

from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame, SparkSession

from spark_hist_boost.cli.columns import column, unused_name
from spark_hist_boost.cli.data_checks import warn_of_times
from spark_hist_boost.cli.io.csv_writer import write_csv
from spark_hist_boost.cli.io.reading import read_table
from spark_hist_boost.cli.io.table import ReadRequest, Table
from spark_hist_boost.cli.job import exit_code_of, say, start_spark
from spark_hist_boost.cli.options import PredictOptions, parse_predict_options
from spark_hist_boost.cli.results import input_of, writing_results
from spark_hist_boost.cli.saved import load_layout, load_stages
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.serving.schema import TIMES
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath, check_arrived


def main(argv: Sequence[str], prog: str = "predict.py") -> int:
    """Run the job with these flags, and return its exit code."""

    def job() -> None:
        options = parse_predict_options(argv, prog)
        predict(start_spark("predict"), options)

    return exit_code_of(job)


def predict(spark: SparkSession, options: PredictOptions) -> None:
    """Read the file as the training file was read, score it, and write Parquet or CSV."""
    given = HadoopPath(spark, options.output)
    output = HadoopPath(spark, given.absolute) if given.name in ("", "..") else given
    inputs = [
        input_of(spark, "--data", options.data, options.format),
        input_of(spark, "--model", options.model),
    ]
    names = [output.name]
    replaceable = names if options.overwrite else []
    with writing_results("predict", output.parent, names, inputs, replaceable) as scratch:
        model, layout = load_stages(spark, options.model)[-1], load_layout(spark, options.model)
        _read_as_in_training(spark, model)
        options = options.with_defaults(**layout.spelling)
        table = read_table(ReadRequest(spark, options.data, options, layout))
        is_csv = output.name.lower().endswith(".csv")
        with blaming_input(f"cannot score {options.data}"):
            warn_of_times(table.rows, layout.time_ranges, "rows")
            scored = _scored(table, model, keeps_types=not is_csv)
            if is_csv:
                write_csv(_with_plain_probabilities(scored, model), scratch / output.name)
            else:
                scored.write.parquet(str(scratch / output.name))
                check_arrived(spark, str(scratch / output.name))
    say(f"Wrote {output}")


def _read_as_in_training(spark: SparkSession, model: Any) -> None:
    """Match categories in any letter case, and read times in the zone of training.

    A model of format version 1 has no zone, and would otherwise match categories exactly.
    """
    model._amend_schema(exact_categories=False)
    if TIMES.intersection(model._schema.typed_slots.values()):
        spark.conf.set("spark.sql.session.timeZone", model._schema.time_zone)


def _scored(table: Table, model: Any, keeps_types: bool) -> DataFrame:
    """Score the rows. Input cells stay as written, or typed if `keeps_types` and none is lost."""
    names = [n for n, how in table.conversions.items() if not (keeps_types and how.is_lossless)]
    prefix = unused_name("written", [name.partition(" ")[0] for name in table.cells.columns])
    copies = {name: f"{prefix} {index}" for index, name in enumerate(names)}
    rows = table.cells.select(*table.values, *(column(n).alias(copies[n]) for n in names))
    written = {name: column(copy) for name, copy in copies.items()}
    return model.transform(rows).withColumns(written).drop(*copies.values())


def _with_plain_probabilities(scored: DataFrame, model: Any) -> DataFrame:
    """Replace the vectors, which a spreadsheet cannot use, with a column for each class."""
    if not isinstance(model, FittedClassifier):
        return scored
    name, raw = (model.getOrDefault(param) for param in ("probabilityCol", "rawPredictionCol"))
    probabilities = vector_to_array(column(name))
    by_class: dict[str, Column] = {}
    for index, label in enumerate(model.classes):
        class_name = unused_name(f"{name}_{_label_text(label)}", [*scored.columns, *by_class])
        by_class[class_name] = probabilities[index]
    return scored.withColumns(by_class).drop(name, raw)


def _label_text(label: float | bool | str) -> str:
    if isinstance(label, bool):
        return str(label).lower()
    return label if isinstance(label, str) else f"{label:.15g}"
