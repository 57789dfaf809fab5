"""usage: spark-hist-boost [SPARK-SUBMIT'S OPTIONS] train|predict|inspect [FLAGS]

  train     train a model, test it, and save it with a report
  predict   score rows with that model
  inspect   describe a saved model

Each has its own --help. Options before it, such as --master or --driver-memory, go to Spark.
"""

import os
import shlex
import shutil
import sys
from importlib import import_module

from spark_hist_boost import __version__
from spark_hist_boost.spark_home import require_pyspark

_MODULES = {"train": "train", "predict": "predict", "inspect": "inspecting"}
_QUIET = ["--conf", "spark.ui.showConsoleProgress=false"]  # The jobs show their own progress.


def main() -> int:
    """Pass the options before the job's name to Spark, and run the job with the rest."""
    argv = sys.argv[1:]
    name = next((word for word in argv if word in _MODULES), None)
    if argv in (["--help"], ["-h"], ["--version"]):
        print(__version__ if argv == ["--version"] else __doc__)
        return 0
    if name is None:
        print(__doc__, file=sys.stderr)
        return 2
    if missing := _missing_software():
        print(f"error: {missing}", file=sys.stderr)
        return 1
    index = argv.index(name)
    earlier = os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
    os.environ["PYSPARK_SUBMIT_ARGS"] = f"{shlex.join([*_QUIET, *argv[:index]])} {earlier}"
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    job = import_module(f"spark_hist_boost.cli.{_MODULES[name]}")
    return job.main(argv[index + 1 :], f"spark-hist-boost {name}")


def _missing_software() -> str | None:
    try:
        require_pyspark()
    except ImportError as error:
        return str(error)
    # A cluster's Spark may set JAVA_HOME itself, in spark-env.sh.
    if any(map(os.environ.get, ("JAVA_HOME", "SPARK_HOME"))) or shutil.which("java"):
        return None
    return "Spark needs Java 17 or 21: install it, or set JAVA_HOME"
