from contextlib import chdir, contextmanager

import pytest


@pytest.fixture(scope="session")
def working_in(spark):
    """Return a context manager that makes a folder the working one, for Python and for Spark."""
    hadoop = spark._jvm.org.apache.hadoop.fs
    files = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())

    @contextmanager
    def working_in(folder):
        previous = files.getWorkingDirectory()
        files.setWorkingDirectory(hadoop.Path(str(folder)))
        try:
            with chdir(folder):
                yield
        finally:
            files.setWorkingDirectory(previous)

    return working_in
