"""A model's methods for scoring where there is no Python: in the JVM, and in an ONNX runtime.

`serving/formats/` restates the model as one formula, and writes that in either form.
"""

from pyspark.ml.feature import SQLTransformer

from spark_hist_boost.serving.formats.formula import formula_of
from spark_hist_boost.serving.formats.sql import to_sql
from spark_hist_boost.serving.formats.terms import Formula
from spark_hist_boost.serving.models import Model
from spark_hist_boost.serving.scorer import Scorer


class Deployable:
    """A fitted model that can be written as Spark SQL or as an ONNX graph."""

    _model: Model

    def toSQLTransformer(self) -> SQLTransformer:
        """Export the model as one SQL statement, which Spark runs with no Python and no JAR.

        The stage reads columns with the types of training. It can be saved, and then loaded in
        Scala or Java. Its `getStatement()` is plain SQL, with `__THIS__` for the table.

        Returns
        -------
        pyspark.ml.feature.SQLTransformer
            A stage that adds `predictionCol`, and whichever of `probabilityCol`, `quantilesCol`
            and `intervalCol` the model has. Vectors are arrays.

        Raises
        ------
        InputError
            If the statement would have over 20,000,000 characters, or about 500,000 leaves.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> model.toSQLTransformer().transform(rows).tail(1)
        [Row(x=99, label=10, prediction=10.0)]
        """
        return SQLTransformer(statement=to_sql(self._formula()))

    def toONNX(self) -> bytes:
        """Export the model for ONNX Runtime. This needs the `onnx` package, and no JVM.

        Each raw column is an input of its name, with the shape [N, 1], or [N, width] for vectors.
        Strings are strings. All else is float64, with NaN for a missing value, and times as seconds
        since 1970.

        Returns
        -------
        bytes
            The content of an `.onnx` file. Its outputs are those of `toSQLTransformer`, with the
            shape [N] for a number and [N, length] for a vector.

        Examples
        --------
        >>> import onnxruntime
        >>> from spark_hist_boost import HistBoostRegressor
        >>> rows = spark.range(100).selectExpr("id as x", "if(id < 50, 0, 10) as label")
        >>> model = HistBoostRegressor(featuresCols=["x"], maxIter=1, stepSize=1).fit(rows)
        >>> session = onnxruntime.InferenceSession(model.toONNX())
        >>> session.run(["prediction"], {"x": [[20.0], [80.0]]})
        [array([ 0., 10.])]
        """
        from spark_hist_boost.serving.formats.onnx import to_onnx

        return to_onnx(self._formula())

    def _formula(self) -> Formula:
        return formula_of(self._model, self._scorer())

    def _scorer(self) -> Scorer:
        raise NotImplementedError
