"""Which PySpark the package runs on: a cluster's own, rather than one that pip has brought along.

PySpark works only with the JVM side of its own release. `spark-submit` sees to that by putting its
Spark's PySpark first on the path. A plain Python process gets the one that pip installed, if any,
and that starts the Spark in SPARK_HOME, whatever its version.
"""

import os
import re
import sys
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_OLDEST = (3, 5)
_CONNECT_VARIABLES = ("SPARK_REMOTE", "SPARK_CONNECT_MODE_ENABLED")


def use_spark_home() -> None:
    """Put SPARK_HOME's PySpark on the path, as `spark-submit` does. Raise if it is too late."""
    home = os.environ.get("SPARK_HOME", "")
    archive = Path(home, "python/lib/pyspark.zip")
    if not home or not archive.is_file():
        return
    if (found := find_spec("pyspark")) and found.origin:
        installed = Path(found.origin).parent
        # One without JARs was chosen by Spark itself, or is a Connect client, which starts no JVM.
        if not (installed / "jars").is_dir() or any(map(os.environ.get, _CONNECT_VARIABLES)):
            return
        ours, theirs = _version(installed), _version(zipfile.Path(archive, "pyspark/"))
        if ours == theirs:
            return
        if "pyspark" in sys.modules:
            if release(ours) == release(theirs):
                return
            raise ImportError(
                f"PySpark {ours} is imported, but SPARK_HOME ({home}) holds Spark {theirs}. Import "
                "spark_hist_boost first, run spark-submit, uninstall pyspark, or unset SPARK_HOME."
            )
    sys.path[:0] = map(str, [archive, *archive.parent.glob("py4j-*.zip")])


def require_pyspark() -> None:
    """Raise an ImportError that says what to do, unless a PySpark that will do can be imported."""
    if not find_spec("pyspark"):
        raise ImportError(
            "This Python has no PySpark. On a cluster, run spark-submit or set SPARK_HOME. "
            "Elsewhere, run: pip install pyspark"
        )
    if all(map(_is_installed, ("pyspark", "databricks-connect"))):
        raise ImportError(
            "pip has written pyspark over the files of databricks-connect. Uninstall both, install "
            "databricks-connect again, and install spark-hist-boost with --no-deps."
        )
    import pyspark

    if release(pyspark.__version__) < _OLDEST:
        raise ImportError(
            f"spark-hist-boost needs PySpark 3.5 or 4.x, but {Path(pyspark.__file__).parent} "
            f"is {pyspark.__version__}."
        )


def release(version: str) -> tuple[int, ...]:
    """Return the major and the minor number of a version such as `3.5.1+amzn.0`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def _version(package: Path | zipfile.Path) -> str:
    return re.findall(r"""__version__.*["'](.+)["']""", (package / "version.py").read_text())[-1]
