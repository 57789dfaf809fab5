import pytest

# On a few rows, planning and compiling a query take much longer than running it.
FOR_TINY_QUERIES = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}


@pytest.fixture(autouse=True)
def _interpreted_queries(request, monkeypatch):
    """Have Spark interpret the quick tests' queries. The slow tests run it as users do."""
    if "spark" not in request.fixturenames or request.node.get_closest_marker("slow"):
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
