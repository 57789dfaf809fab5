"""Saving and loading stages, through Spark's file systems or from local files without a JVM.

`metadata/` holds Spark's JSON with the params, to which we add a format version, a checksum and the
model's state. `data/` holds one Parquet table. `docs/models.md` gives the format.
"""

import json
import os
import uuid
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
from spark_hist_boost.serving.checksum import checksum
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

FORMAT_VERSION = 2
_METADATA_KEY = "sparkHistBoost"  # our part of Spark's metadata
_ORDER = "position"  # Parquet files do not promise to keep the order of rows.
_READ_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    OSError,
    pa.ArrowException,
    *SPARK_ERRORS,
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
        >>> model = HistBoostClassificationModel.loadLocal("late-model")  # doctest: +SKIP
        >>> model.scoreLocal(frame)["probability"]  # doctest: +SKIP
        """
        return cast(Self, _LocalFileReader(cls).load(_stage_folder(path)))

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
        if params := self._stage._functions():
            raise InputError(
                f"{params[0].name} has a Python function, and nothing saved holds code. Clear it "
                "before saving. The fitted model can be saved."
            )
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
        state, table = stage._state()
        ours = {"formatVersion": FORMAT_VERSION, "hasData": table is not None, "state": state}
        maps = stage._paramMap, stage._defaultParamMap
        params = [{param.name: value for param, value in pairs.items()} for pairs in maps]
        ours["checksum"] = checksum([state, *params], table)
        DefaultParamsWriter.saveMetadata(
            stage, path, metadata_context(spark), {_METADATA_KEY: ours}
        )
        check_arrived(spark, f"{path}/metadata")
        if table is not None:
            ordered = table.append_column(_ORDER, pa.array(np.arange(len(table))))
            from_arrow(spark, ordered).coalesce(1).write.parquet(f"{path}/data")
            check_arrived(spark, f"{path}/data")


class _Reader(MLReader):
    """Loads a stage through Spark, and refuses another class, a newer format or damage."""

    def __init__(self, stage_class: type[Saveable]) -> None:
        super().__init__()
        self._class = stage_class

    def load(self, path: str | os.PathLike[str]) -> Saveable:
        path = os.fspath(path)
        fault = f"{path} has no readable metadata/ of a saved model"
        try:
            metadata = self._read_metadata(path)
            fault = f"The model at {path} is damaged"
            return self._stage(metadata, path)
        except InputError:
            raise
        except _READ_ERRORS as error:
            raise InputError(f"{fault}: {cause_of(error)}") from None

    def _stage(self, metadata: dict[str, Any], path: str) -> Saveable:
        wanted = f"{self._class.__module__}.{self._class.__name__}"
        if metadata["class"] != wanted:
            raise InputError(f"{path} holds a {metadata['class']}, not a {wanted}.")
        ours, table = metadata[_METADATA_KEY], None
        if (version := ours["formatVersion"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this spark-hist-boost reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        if ours["hasData"]:
            table = self._read_table(path).sort_by(_ORDER).drop_columns(_ORDER)
        params = metadata["paramMap"], metadata["defaultParamMap"]
        if ours["checksum"] != checksum([ours["state"], *params], table):
            raise ValueError("its content does not match its checksum")
        stage = self._class._from_state(ours["state"], table)
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage

    def _read_metadata(self, path: str) -> dict[str, Any]:
        return DefaultParamsReader.loadMetadata(path, metadata_context(self.sparkSession))

    def _read_table(self, path: str) -> pa.Table:
        return to_arrow(self.sparkSession.read.parquet(f"{path}/data"))


class _LocalFileReader(_Reader):
    """Reads the same files without a session."""

    def _read_metadata(self, path: str) -> dict[str, Any]:
        return json.loads(b"".join(map(Path.read_bytes, Path(path).glob("metadata/part-*"))))

    def _read_table(self, path: str) -> pa.Table:
        return pq.read_table(Path(path, "data"))


def _stage_folder(path: str | os.PathLike[str]) -> Path:
    """Return the local folder of the stage itself, a tuner's best model or a pipeline's one."""
    folder = Path(os.fspath(path).removeprefix("file:")).expanduser()
    if not folder.exists():
        remedy = "Copy it here, or use load" if "://" in str(path) else "Check the path"
        raise InputError(f"{path} does not exist on this machine. {remedy}.")
    if not (folder / "metadata").is_dir():
        inner = sorted(folder.glob("*/metadata"))
        remedy = f"Did you mean {inner[0].parent}?" if inner else "Give the folder that save wrote."
        raise InputError(f"{path} has no metadata/ of a saved model. {remedy}")
    if (folder / "bestModel").is_dir():
        return _stage_folder(folder / "bestModel")
    stages = list(folder.glob("stages/*/metadata"))
    if len(stages) > 1:
        raise InputError(
            f"{path} is a pipeline of {len(stages)} stages, and loadLocal reads one. Give it "
            f"the model's folder under {folder / 'stages'}, and apply the others yourself."
        )
    return stages[0].parent if stages else folder
