"""The two errors that users see."""


class InputError(ValueError):
    """The data, a param or a saved model cannot be used. The message says which, and why.

    Examples
    --------
    >>> from spark_hist_boost import HistBoostClassifier, InputError
    >>> try:
    ...     HistBoostClassifier(n_estimators=50)
    ... except InputError as error:
    ...     print(error)
    HistBoostClassifier has no param 'n_estimators'. Use 'maxIter'.
    """


class FitError(RuntimeError):
    """A fit on valid input could not finish: it was cancelled, Spark gave up, or a step failed.

    Examples
    --------
    >>> from spark_hist_boost import FitError, ps
    >>> try:
    ...     ps.ParameterServer({"w": ps.Vector(1)}).run(spark.range(3), lambda *_: 1 / 0)
    ... except FitError as error:
    ...     print(error)
    A step failed at ..., line 2. ZeroDivisionError: division by zero
    """
