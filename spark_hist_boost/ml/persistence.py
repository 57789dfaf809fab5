"""Saving and loading, through Spark's own file systems. `docs/models.md` gives the format."""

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
    path_on,
    refuse_unless_stage,
    replacing,
)

FORMAT_VERSION = 2
_OURS = "sparkHistBoost"  # our part of Spark's metadata
_DAMAGE = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    OSError,
    pa.ArrowException,
)
_ORDER = "position"  # Parquet files do not promise to keep the order of rows


class Saveable(StageParams, MLReadable, MLWritable):
    """A stage whose params are saved. A model adds its state: plain JSON, and one table."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Spark saves the module's name. The top-level one lets files move between releases.
        if (
            cls.__module__.startswith("spark_hist_boost.")
            and cls.__name__ in spark_hist_boost.__all__
        ):
            cls.__module__ = "spark_hist_boost"

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)

    @classmethod
    def loadLocal(cls, path: str | os.PathLike[str]) -> Self:
        """`load` from this machine's files, without Spark or Java."""
        return cast(Self, _LocalReader(cls).load(path))

    def _state(self) -> tuple[dict[str, Any], pa.Table | None]:
        return {}, None

    @classmethod
    def _from_state(cls, state: dict[str, Any], table: pa.Table | None) -> Self:
        return cls()


class _Writer(MLWriter):
    def __init__(self, stage: Saveable) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        for param in self._stage._functions():
            raise InputError(
                f"{param.name} has a Python function, and nothing saved holds code. Clear it "
                "before saving. The fitted model can be saved."
            )
        refuse_unless_stage(self.sparkSession, os.fspath(path))
        if not self.shouldOverwrite:
            self.saveImpl(os.fspath(path))
        elif isinstance(target := path_on(self.sparkSession, os.fspath(path)), HadoopPath):
            with replacing(target.parent, [target.name]) as scratch:
                self.saveImpl(str(scratch / target.name))
        else:
            self._overwrite_remotely(target)

    def _overwrite_remotely(self, target: RemotePath) -> None:
        """Connect cannot rename, so a whole copy lies beside the path while that is rewritten."""
        spare = RemotePath(self.sparkSession, f"{str(target).rstrip('/')}.{uuid.uuid4().hex[:8]}")
        self.saveImpl(str(spare))
        target.unlink()
        self.saveImpl(str(target))
        spare.unlink()

    def saveImpl(self, path: str) -> None:
        spark, (state, table) = self.sparkSession, self._stage._state()
        ours = {"formatVersion": FORMAT_VERSION, "hasData": table is not None, "state": state}
        maps = self._stage._paramMap, self._stage._defaultParamMap
        params = [{param.name: value for param, value in own.items()} for own in maps]
        ours["checksum"] = checksum([state, *params], table)
        DefaultParamsWriter.saveMetadata(self._stage, path, metadata_context(spark), {_OURS: ours})
        if table is not None:
            ordered = table.append_column(_ORDER, pa.array(np.arange(len(table))))
            from_arrow(spark, ordered).coalesce(1).write.parquet(f"{path}/data")


class _Reader(MLReader):
    def __init__(self, stage_class: type[Saveable]) -> None:
        super().__init__()
        self._class = stage_class

    def load(self, path: str | os.PathLike[str]) -> Saveable:
        path = os.fspath(path)
        metadata = self._metadata(path)
        try:
            return self._stage(self._checked(metadata, path), metadata, path)
        except InputError:
            raise
        except (*_DAMAGE, *SPARK_ERRORS) as error:
            raise InputError(f"The model at {path} is damaged: {cause_of(error)}") from None

    def _stage(self, ours: dict[str, Any], metadata: dict[str, Any], path: str) -> Saveable:
        table = self._table(path).sort_by(_ORDER).drop_columns(_ORDER) if ours["hasData"] else None
        params = metadata["paramMap"], metadata["defaultParamMap"]
        if ours["checksum"] != checksum([ours["state"], *params], table):
            raise ValueError("its content does not match its checksum")
        stage = self._class._from_state(ours["state"], table)
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage

    def _metadata(self, path: str) -> dict[str, Any]:
        try:
            return self._read_metadata(path)
        except (*_DAMAGE, *SPARK_ERRORS) as error:
            cause = cause_of(error)
            raise InputError(
                f"{path} has no readable metadata/ of a saved model: {cause}"
            ) from None

    def _read_metadata(self, path: str) -> dict[str, Any]:
        return DefaultParamsReader.loadMetadata(path, metadata_context(self.sparkSession))

    def _table(self, path: str) -> pa.Table:
        return to_arrow(self.sparkSession.read.parquet(f"{path}/data"))

    def _checked(self, metadata: dict[str, Any], path: str) -> dict[str, Any]:
        wanted = f"{self._class.__module__}.{self._class.__name__}"
        if metadata["class"] != wanted:
            raise InputError(f"{path} holds a {metadata['class']}, not a {wanted}.")
        if (version := metadata[_OURS]["formatVersion"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this spark-hist-boost reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        return metadata[_OURS]


class _LocalReader(_Reader):
    def load(self, path: str | os.PathLike[str]) -> Saveable:
        """A pipeline of one stage, such as the train job's, or a tuner stands for its model."""
        folder = Path(os.fspath(path).removeprefix("file:")).expanduser()
        if not folder.exists():
            remedy = "Copy it here, or use load" if "://" in str(path) else "Check the path"
            raise InputError(f"{path} does not exist on this machine. {remedy}.")
        if not (folder / "metadata").is_dir():
            inner = [own.parent for own in sorted(folder.glob("*/metadata"))]
            remedy = f"Did you mean {inner[0]}?" if inner else "Give the folder that save wrote."
            raise InputError(f"{path} has no metadata/ of a saved model. {remedy}")
        if (folder / "bestModel").is_dir():
            return self.load(folder / "bestModel")
        stages = sorted(own.parent for own in folder.glob("stages/*/metadata"))
        if len(stages) > 1:
            raise InputError(
                f"{path} is a pipeline of {len(stages)} stages, and loadLocal reads one. Give it "
                f"the model's folder under {folder / 'stages'}, and apply the others yourself."
            )
        return super().load(stages[0] if stages else folder)

    def _read_metadata(self, path: str) -> dict[str, Any]:
        return json.loads(b"".join(map(Path.read_bytes, Path(path).glob("metadata/part-*"))))

    def _table(self, path: str) -> pa.Table:
        return pq.read_table(Path(path, "data"))
