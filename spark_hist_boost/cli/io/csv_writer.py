"""Writing one CSV file that is safe to open in a spreadsheet."""

import re

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_hist_boost.cli.columns import column
from spark_hist_boost.spark.storage import HadoopPath, check_arrived

# A spreadsheet runs such text, unless an apostrophe comes first. A signed number is harmless.
_FORMULA = r"\A(?![-+](?i:[\d.,' ]*(e[-+]?\d+|%)?|inf|infinity)$)(?=[\t\r]|\s*[-+=@])"


def write_csv(rows: DataFrame, file: HadoopPath) -> None:
    """Write the rows in a single task. The file's folder must be a scratch folder."""
    header = [re.sub(_FORMULA, "'", name) for name in rows.columns]
    folder = file.parent / "parts"
    cells = [_as_cell(column(field.name), field.dataType) for field in rows.schema]
    writer = rows.select(cells).toDF(*header).coalesce(1).write.options(header=True, escape='"')
    writer.csv(str(folder), ignoreLeadingWhiteSpace=False, ignoreTrailingWhiteSpace=False)
    check_arrived(rows.sparkSession, str(folder))
    (part,) = (name for name in folder.child_names() if name.startswith("part-"))
    (folder / part).rename(file)


def _as_cell(value: Column, kind: T.DataType) -> Column:
    match kind:
        case T.StringType():
            return F.regexp_replace(value, _FORMULA, "'")
        case T.BinaryType():
            return F.hex(value)
        case T.UserDefinedType():
            return F.to_json(F.unwrap_udt(value))
        case T.ArrayType() | T.MapType() | T.StructType():
            return F.to_json(value)
        case other if other.typeName() in ("void", "variant"):
            return _as_cell(value.cast("string"), T.StringType())
    return value
