import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
# The tests' queries are too short to repay the JVM's optimising compiler.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC"
)
# The tests start hundreds of Python processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# These files take minutes each. Started first, they leave the short ones to even out the processes.
LONGEST_FILES = (
    "tests/spark/test_executors.py",
    "tests/cli/test_jobs.py",
    "tests/ecosystem/",
    "tests/docs/",
    "tests/trees/cuda/",
    "tests/spark/test_transports.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files of most tests first.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in LONGEST_FILES])


@pytest.fixture(scope="session", autouse=True)
def _spark_home_without_sources(tmp_path_factory):
    """Hide `pyspark.zip`, so that Spark's Python workers import the PySpark that pip has compiled.

    The archive has no bytecode, and compiling it is nearly half of a worker's start.
    """
    with pytest.MonkeyPatch.context() as patch:
        if "SPARK_HOME" not in os.environ:
            home, installed = tmp_path_factory.mktemp("home"), Path(find_spec("pyspark").origin)
            for name in ("bin", "jars"):
                (home / name).symlink_to(installed.with_name(name))
            patch.setenv("SPARK_HOME", str(home))
        yield


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config("spark.local.dir", str(tmp_path_factory.mktemp("spark")))
        .config("spark.python.unix.domain.socket.enabled", "true")
        .getOrCreate()
    )
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets."""
    folder = os.environ.get("SPARK_HIST_BOOST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set SPARK_HIST_BOOST_DATA to the folder of public data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="module", autouse=True)
def _session_restored():
    """Undo what a test file leaves in the shared session.

    A job that runs in this process changes the session's conf, and a test's `localCheckpoint` stays
    cached until the JVM happens to collect it.
    """
    yield
    sql = sys.modules.get("pyspark.sql")
    if session := sql and sql.SparkSession.getActiveSession():
        from spark_hist_boost.cli.job import _SETTINGS

        for key in _SETTINGS:
            session.conf.unset(key)
        for rdd in session.sparkContext._jsc.getPersistentRDDs().values():
            if rdd.isCheckpointed():
                rdd.unpersist()
