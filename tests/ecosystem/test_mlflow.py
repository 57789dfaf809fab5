import pytest
from pyspark.ml import Pipeline

from spark_hist_boost import HistBoostClassifier

pytestmark = pytest.mark.slow


def test_a_logged_pipeline_loads_in_both_flavours(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.spark

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/store.db")
    rows = spark.range(500).selectExpr(
        "sin(id) as x", "string(id % 3) as word", "int(id % 3 = 1) as label"
    )
    pipeline = Pipeline(stages=[HistBoostClassifier(featuresCols=["x", "word"])]).fit(rows)
    with mlflow.start_run():
        logged = mlflow.spark.log_model(pipeline, "model", pip_requirements=["spark-hist-boost"])
    scored = pipeline.transform(rows).collect()
    assert mlflow.spark.load_model(logged.model_uri).transform(rows).collect() == scored
    served = mlflow.pyfunc.load_model(logged.model_uri).predict(rows.drop("label").toPandas())
    assert list(served) == [row.prediction for row in scored]
    assert set(served) == {0, 1}
