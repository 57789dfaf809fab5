"""A synchronous parameter server: tables of numbers that workers fetch and push by key.

`docs/parameter-server.md` shows how to use it. Inside, `learner.py` is the driver's side of a
round, `client.py` a worker's and `tables.py` a server's, and `routing.py` links the last two. The
public names are imported on first use, because `ParameterServer` is a Spark ML stage and the rest
of this package needs no PySpark.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spark_hist_boost.ml.parameter_server import Client, Matrix, ParameterServer, Vector

__all__ = ["Client", "Matrix", "ParameterServer", "Vector"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("spark_hist_boost.ml.parameter_server"), name)
