"""The parameter server's public API, on Spark."""

import re
from pathlib import Path

import numpy as np
import pytest

from spark_hist_boost import FitError, InputError, ps

PAGE = Path(__file__).parents[2] / "docs" / "parameter-server.md"
FORMAT_1 = Path(__file__).parent / "saved" / "format-1" / "tables"


def test_the_docs_page_learns_the_ratings(spark, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {}
    exec(code.replace('"factors"', repr(str(tmp_path / "factors"))), names)
    history, factors = names["summary"].objectiveHistory, names["factors"]
    assert history[-1] < history[0] / 100
    errors = factors["users"] @ factors["films"].T - names["tastes"] @ names["traits"].T
    assert np.abs(errors).mean() < 0.1


@pytest.mark.parametrize("execution", ["resident", pytest.param("jobs", marks=pytest.mark.slow)])
def test_every_row_counts_once_and_a_second_run_goes_on(spark, execution):
    def step(batch, servers):
        seen = servers.fetch(counts=batch.key)
        servers.push("counts", batch.key, batch["a word"].str.len())
        return seen.sum()

    rows = spark.range(0, 100, 1, 3).selectExpr("id % 4 key", "'ab' `a word`")
    tables = {"counts": ps.Vector(5, "long", initial=2**60 * (np.arange(5) == 4))}
    server = ps.ParameterServer(tables, maxIter=2, numWorkers=2, execution=execution)
    summary = server.run(rows, step)
    assert (summary.objectiveHistory, summary.transports) == ([0, 50], [execution])
    assert server.setExecution("driver").run(rows, step).objectiveHistory == [100, 150]
    with pytest.raises(FitError, match=r"test_parameter_server.py, line \d+\. KeyError"):
        server.run(rows, lambda batch, _servers: batch["absent"])
    assert server.collect()["counts"].tolist() == [200, 200, 200, 200, 2**60]


def test_tables_of_every_type_are_saved_whole(spark, tmp_path):
    tables = {
        "long": ps.Vector(3, "long", initial=[0, 2**62 + 1, -1]),
        "int": ps.Matrix(2, 2, "int", initial=7),
        "float": ps.Matrix(2, 1, "float", "mean", initial=[[0.1], [np.nan]]),
        "double": ps.Vector(4),
    }
    server = ps.ParameterServer(tables, numServers=3)
    server.save(tmp_path / "tables")
    for path in (tmp_path / "tables", FORMAT_1):
        loaded = ps.ParameterServer.load(path)
        assert (loaded.getNumServers(), loaded._tables) == (3, server._tables)
        for name, values in loaded.collect().items():
            np.testing.assert_array_equal(values, tables[name].initial, strict=True)


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda: ps.Vector(0), "A size must be a whole number"),
        (lambda: ps.Vector(3, "float16"), "dtype must be one of"),
        (lambda: ps.Vector(3, "int", "mean"), "cannot be averaged"),
        (lambda: ps.Vector(3, "int", initial=0.5), "initial must be int"),
        (lambda: ps.Matrix(3, 2, initial=np.ones((2, 3))), r"of shape \(3, 2\)"),
        (
            lambda: ps.ParameterServer({"a.b": ps.Vector(1)}),
            "named like a variable",
        ),
    ],
)
def test_a_bad_declaration_is_refused(declare, complaint):
    with pytest.raises(InputError, match=complaint):
        declare()
