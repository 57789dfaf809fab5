"""Hadoop paths, and replacing results without a moment in which the old ones are lost."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self

from pyspark.sql import SparkSession

from spark_hist_boost.cluster.failures import SPARK_ERRORS, blaming_input, cause_of
from spark_hist_boost.cluster.versions import is_connect
from spark_hist_boost.errors import InputError

_PIECE_BYTES = 1 << 24
_PIECES = "start long, piece binary"
_ABSENT_OR_TORN = re.compile("PATH_NOT_FOUND|CANNOT_READ_FILE_FOOTER|not a Parquet file")


class HadoopPath:
    """A path on any of Spark's file systems."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        jvm: Any = spark._jvm
        self._spark = spark
        with blaming_input(f"cannot use the path {path}"):
            self._path = jvm.org.apache.hadoop.fs.Path(path)
            self._files = self._path.getFileSystem(spark._jsc.hadoopConfiguration())

    def __str__(self) -> str:
        return self._path.toString() or "."  # Hadoop's name for the working folder is empty

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._spark, f"{str(self).rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self._path.getName()

    @property
    def parent(self) -> Self:
        return type(self)(self._spark, str(self._path.getParent()) or ".")

    @property
    def absolute(self) -> str:
        return self._files.makeQualified(self._path).toString()

    def exists(self) -> bool:
        return self._files.exists(self._path)

    def is_folder(self) -> bool:
        return self._files.isDirectory(self._path)

    def child_names(self) -> list[str]:
        return [status.getPath().getName() for status in self._files.listStatus(self._path)]

    def make_folder(self) -> None:
        if not self._files.mkdirs(self._path):
            raise InputError(f"cannot write in {self.parent}")

    def read_bytes(self) -> bytes:
        with _as_os_error():
            if not self.exists():
                raise FileNotFoundError(str(self))
            with closing(self._unchecked().open(self._path)) as stream:
                return b"".join(iter(lambda: bytes(stream.readNBytes(_PIECE_BYTES)), b""))

    def head(self, size: int) -> bytes:
        """The first bytes, unpacked as Spark would unpack them."""
        jvm: Any = self._spark._jvm
        codecs = jvm.org.apache.hadoop.io.compress.CompressionCodecFactory(self._files.getConf())
        codec = codecs.getCodec(self._path)
        with _as_os_error(), closing(self._files.open(self._path)) as stream:
            return bytes((codec.createInputStream(stream) if codec else stream).readNBytes(size))

    def write_bytes(self, content: bytes) -> None:
        with _as_os_error(), closing(self._unchecked().create(self._path)) as stream:
            for start in range(0, len(content), _PIECE_BYTES):
                stream.write(content[start : start + _PIECE_BYTES])

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def _unchecked(self) -> Any:
        """With Hadoop's local checksum beside it, a file could not be read once it is edited."""
        is_local = self._files.getClass().getSimpleName().endswith("LocalFileSystem")
        return self._files.getRaw() if is_local else self._files

    def rename(self, target: Self) -> None:
        if not self._files.rename(self._path, target._path):
            raise OSError(f"cannot rename {self} to {target}")

    def unlink(self) -> None:
        """With all that it holds. It may be absent."""
        with _as_os_error():
            self._files.delete(self._path, True)


class RemotePath:
    """A path under Spark Connect, which reaches files only by jobs. A "file" is a folder."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark, self._path = spark, path

    def __str__(self) -> str:
        return self._path

    def read_bytes(self) -> bytes:
        try:
            pieces = self._spark.read.schema(_PIECES).parquet(self._path).toArrow()
        except SPARK_ERRORS as error:
            kind = FileNotFoundError if _ABSENT_OR_TORN.search(str(error)) else OSError
            raise kind(cause_of(error)) from None
        return b"".join(pieces.sort_by("start")["piece"].to_pylist())

    def write_bytes(self, content: bytes) -> None:
        starts = range(0, len(content), _PIECE_BYTES)
        pieces = [(start, content[start : start + _PIECE_BYTES]) for start in starts]
        with _as_os_error():
            self._spark.createDataFrame(pieces, _PIECES).write.parquet(self._path, "overwrite")

    def unlink(self) -> None:
        from pyspark.ml.connect.readwrite import RemoteMLWriter

        with _as_os_error():
            RemoteMLWriter.handleOverwrite(self._path, True)


def path_on(spark: SparkSession, path: str) -> HadoopPath | RemotePath:
    return RemotePath(spark, path) if is_connect(spark) else HadoopPath(spark, path)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except SPARK_ERRORS as error:
        raise OSError(cause_of(error)) from None


@contextmanager
def replacing(
    folder: HadoopPath, names: Sequence[str], check: Callable[[], None] = lambda: None
) -> Iterator[HadoopPath]:
    """Yields a scratch folder in which to write `names`; they move to `folder` on success.

    Entering proves that the results can be written, so enter before any long work. `check` may
    raise to stop it, on entering and again before the move; the scratch folder is then kept.
    """
    check()
    folder_is_new = not folder.exists()
    scratch = folder / f"incomplete-{uuid.uuid4().hex[:8]}"
    with blaming_input(f"cannot write in {folder}"):
        scratch.make_folder()
    try:
        yield scratch
    except BaseException:
        scratch.unlink()
        if folder_is_new and not folder.child_names():
            folder.unlink()
        raise
    check()  # another run may have finished meanwhile
    with ExitStack() as undoing:  # should a rename fail, the scratch folder keeps the new results
        for name in names:
            moves = [(folder / name, scratch / f"earlier-{name}"), (scratch / name, folder / name)]
            for source, target in moves if (folder / name).exists() else moves[1:]:
                source.rename(target)
                undoing.callback(target.rename, source)
            (folder / f".{name}.crc").unlink()  # see `_unchecked`
        undoing.pop_all()
    scratch.unlink()
