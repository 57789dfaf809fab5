"""Hadoop paths, and replacing results without a moment in which the old ones are lost."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from pyspark.sql import SparkSession

from spark_hist_boost.cli.spark_errors import blaming_input
from spark_hist_boost.errors import InputError


class HadoopPath:
    """A path on any of Spark's file systems."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        jvm: Any = spark._jvm
        self._spark = spark
        with blaming_input(f"cannot use the path {path}"):
            self._path = jvm.org.apache.hadoop.fs.Path(path)
            self._files = self._path.getFileSystem(spark._jsc.hadoopConfiguration())

    def __str__(self) -> str:
        return self._path.toString()

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._spark, f"{self}/{name}")

    @property
    def name(self) -> str:
        return self._path.getName()

    @property
    def parent(self) -> Self:
        return type(self)(self._spark, str(self._path.getParent()) or ".")

    def exists(self) -> bool:
        return self._files.exists(self._path)

    def is_folder(self) -> bool:
        return self._files.isDirectory(self._path)

    def child_names(self) -> list[str]:
        return [status.getPath().getName() for status in self._files.listStatus(self._path)]

    def make_folder(self) -> None:
        if not self._files.mkdirs(self._path):
            raise InputError(f"cannot write in {self.parent}")

    def write_text(self, text: str) -> None:
        stream = self._files.create(self._path)
        try:
            stream.write(text.encode())
        finally:
            stream.close()

    def rename(self, target: Self) -> None:
        if not self._files.rename(self._path, target._path):
            raise OSError(f"cannot rename {self} to {target}")

    def delete(self) -> None:
        self._files.delete(self._path, True)


@contextmanager
def replacing(folder: HadoopPath, names: Sequence[str], overwrite: bool) -> Iterator[HadoopPath]:
    """Yields a scratch folder in which to write `names`; they move to `folder` on success.

    Entering proves that the results can be written, so enter before any long work.
    """
    _refuse_existing(folder, names, overwrite)
    folder_is_new = not folder.exists()
    scratch = folder / f"incomplete-{uuid.uuid4().hex[:8]}"
    with blaming_input(f"cannot write in {folder}"):
        scratch.make_folder()
    try:
        yield scratch
    except BaseException:
        scratch.delete()
        if folder_is_new and not folder.child_names():
            folder.delete()
        raise
    _refuse_existing(folder, names, overwrite)  # another run may have finished meanwhile
    for name in names:
        # Should a rename fail, the scratch folder stays, with both the old and the new results.
        if (folder / name).exists():
            (folder / name).rename(scratch / f"earlier-{name}")
        (scratch / name).rename(folder / name)
        # With Hadoop's local checksum beside it, a file could not be read once it is edited.
        (folder / f".{name}.crc").delete()
    scratch.delete()


def _refuse_existing(folder: HadoopPath, names: Sequence[str], overwrite: bool) -> None:
    for name in names:
        if not overwrite and (folder / name).exists():
            raise InputError(f"{folder / name} exists already: pass --overwrite to replace it")
