"""Models, checkpoints and the jobs' files on an object store, from hosts that share no disk."""

import io
import json

import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from sklearn.metrics import roc_auc_score

from spark_hist_boost import InputError
from spark_hist_boost.cli import predict, train
from tests.cli.calls import run
from tests.cli.test_jobs import QUICK, customers
from tests.cluster import fits, s3
from tests.frames import column
from tests.spark.faults import after_iteration

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(
        not s3.is_installed(), reason="`make s3` fetches the S3 server and connector"
    ),
]
URL = f"s3a://{s3.BUCKET}"


@pytest.fixture(scope="module")
def store(shared_cluster):
    return s3.Store(shared_cluster.lan)


def save_twice_and_load(path):
    """Return the probabilities of a model that replaced another, and of what is then loaded."""
    rows = fits.rows()
    for learner in ("logistic", "trees"):
        model = Pipeline(stages=[fits.estimator(learner)]).fit(rows)
        model.stages[0].write().overwrite().save(f"{path}/alone")
    model.save(f"{path}/pipeline")
    loaded = type(model.stages[0]).load(f"{path}/alone"), PipelineModel.load(f"{path}/pipeline")
    return [column(each.transform(rows), "probability").tolist() for each in (model, *loaded)]


def test_saved_models_give_the_same_answers(cluster, store):
    original, alone, in_pipeline = cluster.driver.call(save_twice_and_load, f"{URL}/models")
    assert original == alone == in_pipeline
    assert {path.split("/")[0] for path in store.read("models")} == {"alone", "pipeline"}


def refuse_to_save(path):
    with pytest.raises(InputError, match="is not just a saved model"):
        fits.estimator("trees").write().overwrite().save(path)


def test_saving_spares_other_objects(cluster, store):
    store.write("lake/rows.csv", b"mine")
    cluster.driver.call(refuse_to_save, f"{URL}/lake")
    assert store.read("lake") == {"rows.csv": b"mine"}


def interrupted_fit(params):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), after_iteration(4, interrupt):
        fits.estimator("trees", **params).fit(fits.rows())


def test_a_fit_goes_on_from_its_checkpoint(cluster, store):
    params = {"checkpointDir": f"{URL}/checkpoints", "checkpointInterval": 1}
    cluster.driver.call(interrupted_fit, params)
    assert len(store.read("checkpoints")) == 2
    outcome = fits.fit_on(cluster.driver, **params)
    assert outcome.check() == ["resident"]
    assert outcome.summary.rounds < outcome.summary.totalIterations
    assert not store.read("checkpoints")


def run_jobs():
    data, output = f"{URL}/customers/train.csv", f"{URL}/trained"
    test = f"{URL}/customers/test.csv"
    flags = "--data", data, "--test", test, "--label", "status", "--output", output
    scoring = "--model", f"{output}/model", "--data", test, "--output", f"{URL}/scored/rows.csv"
    return run(train, *flags, *QUICK), run(predict, *scoring)


def test_the_jobs_read_and_write_objects(cluster, store):
    for seed, (name, rows) in enumerate({"train": 900, "test": 300}.items()):
        store.write(f"customers/{name}.csv", customers(rows, seed).to_csv(index=False).encode())
    assert cluster.driver.call(run_jobs) == (0, 0)
    results = store.read("trained")
    assert not any(path.startswith("incomplete") for path in results)
    assert b"better than a constant guess" in results["report.html"]
    scored = pd.read_csv(io.BytesIO(store.read("scored")["rows.csv"]))
    auc = roc_auc_score(scored["status"], scored["probability_2"])
    assert json.loads(results["metrics.json"])["test"]["auc"] == pytest.approx(auc)
    assert auc > 0.9
