"""What users type where a column is wanted: its name, or a SQL expression."""

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from spark_hist_boost.cli.names import column
from spark_hist_boost.spark.failures import blaming_input


def columns_read(spark: SparkSession, text: str, names: list[str], flag: str) -> list[str]:
    """As `names` spells them. Those that it lacks are as typed. No data is read."""
    spelt = {name.lower(): name for name in names}
    if text.lower() in spelt:
        return [spelt[text.lower()]]
    with blaming_input(f"cannot use {flag} {text!r}, which is no column's name"):
        parsed = spark._jsparkSession.sessionState().sqlParser().parseExpression(text)
    listed = parsed.collectLeaves()
    leaves = (listed.apply(index) for index in range(listed.size()))
    typed = (own.nameParts().head() for own in leaves if own.nodeName() == "UnresolvedAttribute")
    return list(dict.fromkeys(spelt.get(name.lower(), name) for name in typed))


def expression(text: str, names: list[str]) -> Column:
    return column(text) if text.lower() in map(str.lower, names) else F.expr(text)
