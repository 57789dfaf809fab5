from types import SimpleNamespace

import pytest
from pyspark.errors import PythonException

from spark_hist_boost import FitError, InputError
from spark_hist_boost.spark.failures import short_errors
from spark_hist_boost.spark.memory_cap import SETTING, MemoryCap


@pytest.mark.parametrize(
    ("settings", "cap"),
    [
        ({}, None),
        ({SETTING: "0"}, None),
        ({SETTING: "1200"}, (1200, 1)),
        ({SETTING: "2GB", "spark.executor.cores": "4"}, (2048, 4)),
        ({SETTING: "512m", "spark.executor.cores": "4", "spark.task.cpus": "2"}, (512, 2)),
    ],
)
def test_the_cap_is_read_as_spark_reads_it(settings, cap):
    assert MemoryCap.of(settings.get) == cap


def test_a_cap_that_the_libraries_do_not_fit_in_is_refused_with_a_figure():
    with pytest.raises(InputError, match=r"only 300 MB of address space\. Set it to 4096m"):
        MemoryCap(1200, workers=4).check()
    MemoryCap(4096, workers=4).check()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({SETTING: "3g"}, PythonException("MemoryError: no room"), "Set it to 6144m.*no room"),
        ({SETTING: "3g"}, FitError("8 times: [Errno 12] Cannot allocate memory"), "to 6144m"),
        ({SETTING: "3g"}, PythonException("KeyError: 1"), "^Spark failed: KeyError: 1$"),
        ({}, PythonException("MemoryError: no room"), "^Spark failed: MemoryError: no room$"),
    ],
)
def test_only_a_lack_of_memory_under_a_cap_blames_the_cap(settings, error, message):
    rows = SimpleNamespace(sparkSession=SimpleNamespace(conf=settings))
    with pytest.raises(FitError, match=message), short_errors(rows):
        raise error
