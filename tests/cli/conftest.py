import pytest

# On a few rows, planning and compiling a query take much longer than running it.
FOR_TINY_QUERIES = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}
WHOLE_JOBS = ("test_jobs.py", "test_one_answer.py")


@pytest.fixture(autouse=True)
def _interpreted_queries(request, monkeypatch):
    """Have Spark interpret the queries, except where whole jobs are tested as users run them."""
    if "spark" not in request.fixturenames or request.path.name in WHOLE_JOBS:
        yield
        return
    spark = request.getfixturevalue("spark")
    # PySpark 4 otherwise sends the call site of each column expression to the JVM.
    monkeypatch.setattr("pyspark.errors.utils._enable_debugging_cache", False, raising=False)
    for key, value in FOR_TINY_QUERIES.items():
        spark.conf.set(key, value)
    yield
    for key in FOR_TINY_QUERIES:
        spark.conf.unset(key)
