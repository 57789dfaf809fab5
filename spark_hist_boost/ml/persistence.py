"""Saving and loading stages, through Spark's file systems or from local files without a JVM.

`serving/saved.py` has the format, and the local files.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import pyarrow as pa
import pyspark
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

import spark_hist_boost
from spark_hist_boost.errors import InputError
from spark_hist_boost.ml.params import StageParams
from spark_hist_boost.serving import saved
from spark_hist_boost.spark.compat import from_arrow, metadata_context, to_arrow
from spark_hist_boost.spark.failures import SPARK_ERRORS, cause_of
from spark_hist_boost.spark.storage import (
    HadoopPath,
    RemotePath,
    check_arrived,
    path_on,
    refuse_unless_stage,
    replacing,
)


class Saveable(StageParams, MLReadable, MLWritable):
    """A stage whose params are saved. A model adds its state: plain JSON, and one table."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Spark saves the module's name. The top-level one lets files move between releases.
        is_ours = cls.__module__.startswith("spark_hist_boost.")
        if is_ours and cls.__name__ in spark_hist_boost.__all__:
            cls.__module__ = "spark_hist_boost"

    def write(self) -> MLWriter:
        """Return a writer, as in `stage.write().overwrite().save(path)`."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        """Return the reader that `load` uses."""
        return _Reader(cls)

    @classmethod
    def loadLocal(cls, path: str | os.PathLike[str]) -> Self:
        """Load a saved stage from this machine's files, without Spark or Java.

        Parameters
        ----------
        path : str or path-like
            The folder that `save` wrote. A tuner's folder gives its best model, and that of a
            pipeline with one stage gives that stage.

        Returns
        -------
        Self
            The stage. A model has no `summary`.

        Examples
        --------
        >>> from spark_hist_boost import HistBoostClassifier
        >>> HistBoostClassifier(maxIter=7).saveLocal("seven")
        >>> HistBoostClassifier.loadLocal("seven").getMaxIter()
        7
        """
        stages = saved.find_stages(path)
        if len(stages) != 1:
            raise InputError(
                f"{path} is a pipeline of {len(stages)} stages, and loadLocal reads one. To score "
                "with them all, use spark_hist_boost.serving.load."
            )
        return cls._loaded(stages[0].metadata, stages[0].table, stages[0].folder)

    def saveLocal(self, path: str | os.PathLike[str]) -> None:
        """Save the stage to this machine's files, without Spark or Java. `load` reads them too.

        On a cluster, `save` needs a file system that the executors share, and this does not.

        Parameters
        ----------
        path : str or path-like
            A folder that does not exist yet. `loadLocal` has an example.
        """
        self._refuse_functions()
        if "://" in str(path) and not str(path).startswith("file:"):
            raise InputError(f"{path} is not on this machine. Use save.")
        if (folder := saved.local_folder(path)).exists():
            raise InputError(f"{path} exists already. Remove it, or choose another path.")
        given, defaults = self._param_values()
        ours, table = saved.pack(*self._state(), [given, defaults])
        metadata = {
            "class": self._saved_class(),
            "timestamp": round(time.time() * 1000),
            "sparkVersion": pyspark.__version__,
            "uid": self.uid,
            "paramMap": given,
            "defaultParamMap": defaults,
        }
        saved.write_stage(folder, metadata | ours, table)

    @classmethod
    def _saved_class(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    @classmethod
    def _loaded(
        cls, metadata: saved.Json, read_table: Callable[[], pa.Table], path: object
    ) -> Self:
        """Rebuild a saved stage. Refuse another class, a newer format or damage."""
        with saved.reading_stage(path):
            if metadata["class"] != cls._saved_class():
                raise InputError(f"{path} holds a {metadata['class']}, not a {cls._saved_class()}.")
            stage = cls._from_state(*saved.unpack(metadata, read_table, path))
            stage._resetUid(metadata["uid"])
            DefaultParamsReader.getAndSetParams(stage, metadata)
            return stage

    def _param_values(self) -> list[dict[str, Any]]:
        """Return the params that are set, and then the defaults, by name."""
        maps = self._paramMap, self._defaultParamMap
        return [{param.name: value for param, value in pairs.items()} for pairs in maps]

    def _refuse_functions(self) -> None:
        if params := self._functions():
            raise InputError(
                f"{params[0].name} has a Python function, and nothing saved holds code. Clear it "
                "before saving. The fitted model can be saved."
            )

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        """Return what is saved beside the params. `_from_state` rebuilds the stage from it."""
        return {}, None

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table | None) -> Self:
        return cls()


class _Writer(MLWriter):
    """Saves a stage so that a failed overwrite does not lose the earlier one."""

    def __init__(self, stage: Saveable) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        self._stage._refuse_functions()
        path = os.fspath(path)
        refuse_unless_stage(self.sparkSession, path)
        if not self.shouldOverwrite:
            self.saveImpl(path)
        elif isinstance(target := path_on(self.sparkSession, path), HadoopPath):
            with replacing(target.parent, [target.name]) as scratch:
                self.saveImpl(str(scratch / target.name))
        else:
            self._overwrite_remotely(target)

    def _overwrite_remotely(self, target: RemotePath) -> None:
        """Keep a whole copy beside the path while it is rewritten, as Connect cannot rename."""
        spare = RemotePath(self.sparkSession, f"{str(target).rstrip('/')}.{uuid.uuid4().hex[:8]}")
        self.saveImpl(str(spare))
        target.unlink()
        self.saveImpl(str(target))
        spare.unlink()

    def saveImpl(self, path: str) -> None:
        stage, spark = self._stage, self.sparkSession
        ours, table = saved.pack(*stage._state(), stage._param_values())
        DefaultParamsWriter.saveMetadata(stage, path, metadata_context(spark), ours)
        check_arrived(spark, f"{path}/metadata")
        if table is not None:
            from_arrow(spark, table).coalesce(1).write.parquet(f"{path}/data")
            check_arrived(spark, f"{path}/data")


class _Reader(MLReader):
    """Loads a stage through Spark."""

    def __init__(self, stage_class: type[Saveable]) -> None:
        super().__init__()
        self._class = stage_class

    def load(self, path: str | os.PathLike[str]) -> Saveable:
        path, spark = os.fspath(path), self.sparkSession
        with saved.reading_metadata(path), _in_short():
            metadata = DefaultParamsReader.loadMetadata(path, metadata_context(spark))

        def read_table() -> pa.Table:
            with _in_short():
                return to_arrow(spark.read.parquet(f"{path}/data"))

        return self._class._loaded(metadata, read_table, path)


@contextmanager
def _in_short() -> Iterator[None]:
    """Turn Spark's failure to read into an OSError with only its cause."""
    try:
        yield
    except SPARK_ERRORS as error:
        raise OSError(cause_of(error)) from None
