"""The files of a saved stage, and reading and writing them on this machine without Spark.

`metadata/` holds Spark's JSON with the params, to which we add a format version, a checksum and the
stage's state. `data/` holds one Parquet table. `docs/models.md` gives the format.
`ml/persistence.py` moves the same content through Spark's file systems.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_hist_boost.data.arrays import is_set
from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.checksum import checksum

FORMAT_VERSION = 2

Json = dict[str, Any]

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
)


def pack(state: Json, table: pa.Table | None, params: list[Json]) -> tuple[Json, pa.Table | None]:
    """Return our part of the metadata, and the table to write. `params` has both param maps."""
    ours = {"formatVersion": FORMAT_VERSION, "hasData": table is not None, "state": state}
    ours["checksum"] = checksum([state, *params], table)
    if table is not None:
        table = table.append_column(_ORDER, pa.array(np.arange(len(table))))
    return {_METADATA_KEY: ours}, table


def unpack(
    metadata: Json, read_table: Callable[[], pa.Table], path: object
) -> tuple[Json, pa.Table | None]:
    """Return a stage's state and table. Raise for a newer format, or for damage."""
    ours, table = metadata[_METADATA_KEY], None
    if (version := ours["formatVersion"]) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this spark-hist-boost reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    if ours["hasData"]:
        table = read_table().combine_chunks()
        table = table if is_set(table[_ORDER].to_numpy()) else table.sort_by(_ORDER)
        table = table.drop_columns(_ORDER)
    params = metadata["paramMap"], metadata["defaultParamMap"]
    if ours["checksum"] != checksum([ours["state"], *params], table):
        raise ValueError("its content does not match its checksum")
    return ours["state"], table


@contextmanager
def reading_metadata(path: object) -> Iterator[None]:
    """Turn whatever a folder without sound metadata makes its reader raise into an InputError."""
    with _refusing(f"{path} has no readable metadata/ of a saved model"):
        yield


@contextmanager
def reading_stage(path: object) -> Iterator[None]:
    """Turn whatever a damaged stage makes its reader raise into an InputError."""
    with _refusing(f"The model at {path} is damaged"):
        yield


@contextmanager
def _refusing(fault: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _READ_ERRORS as error:
        cause = str(error).strip().partition("\n")[0][:300] or repr(error)
        raise InputError(f"{fault}: {cause}") from None


class SavedStage(NamedTuple):
    """A stage in this machine's files: ours or Spark's."""

    folder: Path
    metadata: Json

    @property
    def class_name(self) -> str:
        return str(self.metadata["class"])

    @property
    def params(self) -> Json:
        return self.metadata.get("defaultParamMap", {}) | self.metadata["paramMap"]

    def table(self) -> pa.Table:
        """Read `data/`. Arrow's reader of whole folders takes longer to import than this to run."""
        if not (files := sorted(self.folder.glob("data/part-*"))):
            raise ValueError("its data/ has no files")
        return pa.concat_tables(pq.ParquetFile(file).read() for file in files)

    def unpack(self) -> tuple[Json, pa.Table | None]:
        return unpack(self.metadata, self.table, self.folder)


def local_folder(path: str | os.PathLike[str]) -> Path:
    return Path(os.fspath(path).removeprefix("file:")).expanduser()


def find_stages(path: str | os.PathLike[str]) -> list[SavedStage]:
    """Return the stages in a local folder, in order. A tuner counts as its best model."""
    folder = local_folder(path)
    if not folder.exists():
        is_remote = "://" in str(path)
        remedy = "Copy it here, or use load with a Spark session" if is_remote else "Check the path"
        raise InputError(f"{path} does not exist on this machine. {remedy}.")
    if not (folder / "metadata").is_dir():
        below = sorted(folder.glob("*/metadata"))
        remedy = f"Did you mean {below[0].parent}?" if below else "Give the folder that save wrote."
        raise InputError(f"{path} has no metadata/ of a saved model. {remedy}")
    if (folder / "bestModel").is_dir():
        return find_stages(folder / "bestModel")
    with reading_metadata(path):
        text = b"".join(map(Path.read_bytes, folder.glob("metadata/part-*")))
        stage = SavedStage(folder, json.loads(text))
        if not stage.class_name.endswith(".PipelineModel"):
            return [stage]
        uids = list(stage.params["stageUids"])
    # A stage is found among the folders that exist, so no saved name becomes a path.
    found = {inner.name.lstrip("0"): inner for inner in folder.glob("stages/*")}
    stages = []
    for number, uid in enumerate(uids):
        if (inner := found.get(f"{number or ''}_{uid}")) is None:
            raise InputError(f"The pipeline at {path} is damaged: it lacks its stage {uid}.")
        stages += find_stages(inner)
    return stages


def write_stage(folder: Path, metadata: Json, table: pa.Table | None) -> None:
    """Write a stage's files into a new local folder. Metadata comes last, to show success."""
    folder.mkdir(parents=True)
    if table is not None:
        (folder / "data").mkdir()
        pq.write_table(table, folder / "data/part-00000.parquet")
    (folder / "metadata").mkdir()
    (folder / "metadata/part-00000").write_text(json.dumps(metadata, separators=(",", ":")) + "\n")
