"""A job that is planned once gets a new broadcast in each run."""

from concurrent.futures import ThreadPoolExecutor
from operator import add

import pandas as pd

from spark_hist_boost.spark.dataset import CELL
from spark_hist_boost.spark.rounds import RepeatedJob
from spark_hist_boost.spark.session import pack, runner_for


def test_each_run_sees_its_own_value_beside_other_jobs_and_broadcasts(spark, monkeypatch):
    queries, query = [], RepeatedJob._query
    monkeypatch.setattr(RepeatedJob, "_query", lambda *given: queries.append(1) or query(*given))

    def runs(factor):
        with runner_for(spark) as runner:
            fixed = runner.broadcast(factor)

            def udf(value, frames):
                ids = [number for frame in frames for number in frame["id"].tolist()]
                yield pd.DataFrame({CELL: [pack([fixed.value * value + n for n in ids])]})

            job = RepeatedJob(runner, spark.range(0, 3, 1, 3), 3, udf, add)
            results = [job(value) for value in (1, 5, 2)]
            fixed.destroy()
            return results

    with ThreadPoolExecutor(2) as threads:
        tens, hundreds = threads.map(runs, (10, 100))
    assert tens == [[10, 11, 12], [50, 51, 52], [20, 21, 22]]
    assert hundreds == [[100, 101, 102], [500, 501, 502], [200, 201, 202]]
    assert len(queries) == 2
