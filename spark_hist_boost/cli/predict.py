"""The predict job: score a file with a saved model, and write its rows with the predictions.

The features are checked for drift as they are scored, so that takes no pass of its own.
"""

from collections.abc import Sequence
from typing import Any

from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame, SparkSession

from spark_hist_boost.cli.columns import column, unused_name
from spark_hist_boost.cli.data_checks import warn_of_times
from spark_hist_boost.cli.drift import print_check
from spark_hist_boost.cli.io.csv_writer import write_csv
from spark_hist_boost.cli.io.table import Table
from spark_hist_boost.cli.job import exit_code_of, say, start_spark
from spark_hist_boost.cli.options import PredictOptions, parse_predict_options
from spark_hist_boost.cli.results import input_of, writing_results
from spark_hist_boost.cli.scoring import SavedModel
from spark_hist_boost.ml.model import FittedClassifier
from spark_hist_boost.spark.failures import blaming_input
from spark_hist_boost.spark.storage import HadoopPath, check_arrived

_CHECK = "check.json"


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
    names, is_csv = [output.name], output.name.lower().endswith(".csv")
    replaceable = names if options.overwrite else []
    # Spark and Arrow skip a file whose name begins with _, so the check is never read as rows.
    check_name = f"_{output.name}.{_CHECK}" if is_csv else f"{output.name}/_{_CHECK}"
    notes = [check_name] if is_csv else []
    with writing_results("predict", output.parent, names, inputs, replaceable, notes) as scratch:
        saved = SavedModel.load(spark, options.model)
        table, model = saved.read(spark, options.data, options), saved.model
        checked = model._check_while_scoring(spark)
        with blaming_input(f"cannot score {options.data}"):
            if saved.layout and not model._schema.profile:
                warn_of_times(table.rows, saved.layout.time_ranges, "rows")
            scored = _scored(table, saved, keeps_types=not is_csv)
            scored = _with_plain_outputs(scored, model, is_csv)
            if is_csv:
                write_csv(scored, scratch / output.name)
            else:
                scored.write.parquet(str(scratch / output.name))
                check_arrived(spark, str(scratch / output.name))
        check = checked()
        records = check.to_json(orient="records", indent=1, double_precision=15)
        (scratch / check_name).write_text(records + "\n")
    print_check(check, model._schema)
    say(f"Wrote {output}, and the check in {output.parent / check_name}")


def _scored(table: Table, saved: SavedModel, keeps_types: bool) -> DataFrame:
    """Score the rows. Input cells stay as written, or typed if `keeps_types` and none is lost."""
    names = [n for n, how in table.conversions.items() if not (keeps_types and how.is_lossless)]
    prefix = unused_name("written", [name.partition(" ")[0] for name in table.cells.columns])
    copies = {name: f"{prefix} {index}" for index, name in enumerate(names)}
    rows = table.cells.select(*table.values, *(column(n).alias(copies[n]) for n in names))
    written = {name: column(copy) for name, copy in copies.items()}
    return saved.transform(rows).withColumns(written).drop(*copies.values())


def _with_plain_outputs(scored: DataFrame, model: Any, is_csv: bool) -> DataFrame:
    """Replace the model's vectors, which few readers know, with a column for each slot.

    A choice among classes keeps its vectors in Parquet, where MLlib's evaluators expect them.
    """
    if model._link.kind == "classes" and not is_csv:
        return scored
    scorer, plain = model._scorer(), dict[str, Column]()
    vectors = {
        output: name
        for output, name in scorer.names.items()
        if scorer.link.widths[output] and output != "predictedLabel" and name in scored.columns
    }
    for output, name in vectors.items():
        values = vector_to_array(column(name))
        for index, slot in enumerate(_slot_names(model, output)):
            plain[unused_name(f"{name}_{slot}", [*scored.columns, *plain])] = values[index]
    return scored.withColumns(plain).drop(*vectors.values())


def _slot_names(model: Any, output: str) -> list[str]:
    """Return what each slot of a vector stands for. Margins are left out, and get no names."""
    if output == "rawPrediction":
        return []
    if output == "interval":
        return ["low", "high"]
    if output == "quantiles":
        return [*map(_label_text, model.getQuantileProbabilities())]
    if isinstance(model, FittedClassifier):
        return [*map(_label_text, model.classes)]
    return model._link.names or [*map(str, range(model._link.count))]


def _label_text(label: float | bool | str) -> str:
    if isinstance(label, bool):
        return str(label).lower()
    return label if isinstance(label, str) else f"{label:.15g}"
