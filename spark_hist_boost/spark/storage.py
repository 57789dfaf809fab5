"""Paths on Spark's file systems, and replacing what lies there without losing it.

A `HadoopPath` reaches files through the driver's JVM, and a `RemotePath` through Connect's jobs.
Hadoop knows nothing of symbolic links on the local disk, so those are left to Python, which runs on
the same machine as the driver's JVM.

A store may be an object store. So nothing here appends or renames onto an existing path, a rename
may fail half-way, and a folder may vanish with its last file.
"""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import unquote

from pyspark.sql import SparkSession

from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.compat import is_connect
from spark_hist_boost.spark.failures import SPARK_ERRORS, cause_of

Result = TypeVar("Result")

_PIECE_BYTES = 1 << 24
_PIECES = "start long, piece binary"
_ABSENT_OR_TORN = re.compile("PATH_NOT_FOUND|CANNOT_READ_FILE_FOOTER|not a Parquet file")
_WILDCARD = re.compile(r"[*?\[\]{}\\]")
_BARE_BUCKET = re.compile(r"[^:/]+://[^/]+")
_CHECKSUM = re.compile(r"\..*\.crc")
_URI = re.compile(r"(?s)([^:/]+):(?://([^/]*?)(?::\d+)?(?=/|$))?(.*)")
# What Spark's writers leave in the folder of a stage, ours or MLlib's, at any depth.
_STAGE_ENTRY = re.compile(
    r"(metadata|data|stages|estimator|evaluator|bestModel|subModels|treesMetadata|classifier"
    r"|model_\d+|epm_\w+)/(.*/)?(part-[^/]*|_SUCCESS|_(started|committed)_[^/]*)?"
)


class StorageError(OSError):
    """A file system refused or failed a call."""


def _file_call(method: Callable[..., Result]) -> Callable[..., Result]:
    """Make a path's method raise a one-line StorageError in place of Spark's errors."""

    @wraps(method)
    def call(path: object, *arguments: Any) -> Result:
        try:
            return method(path, *arguments)
        except SPARK_ERRORS as error:
            raise StorageError(f"cannot use {path}: {cause_of(error)}") from None

    return call


class HadoopPath:
    """A path on any of Spark's file systems, with methods like those of `pathlib.Path`."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        jvm: Any = spark._jvm
        self._spark = spark
        if _BARE_BUCKET.fullmatch(path):  # Hadoop would take it for a home folder in the bucket.
            path += "/"
        try:
            self._path = jvm.org.apache.hadoop.fs.Path(path)
            self._files = self._path.getFileSystem(spark._jsc.hadoopConfiguration())
        except SPARK_ERRORS as error:  # Its connector or its credentials may be missing.
            raise InputError(f"cannot use the path {path}: {cause_of(error)}") from None

    def __str__(self) -> str:
        return self._path.toString() or "."  # Hadoop's name for the working folder is empty.

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._spark, f"{str(self).rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self._path.getName()

    @property
    def parent(self) -> Self:
        return type(self)(self._spark, str(self._path.getParent() or self) or ".")

    @property
    def absolute(self) -> str:
        return self._files.makeQualified(self._path).toString()

    @property
    def local(self) -> Path | None:
        """Return the same path for Python, if it is on this machine's disk."""
        uri = self._files.makeQualified(self._path).toUri()
        return Path(uri.getPath()) if uri.getScheme() == "file" else None

    @_file_call
    def exists(self) -> bool:
        return self._files.exists(self._path)

    def is_link(self) -> bool:
        return (local := self.local) is not None and local.is_symlink()

    @_file_call
    def is_folder(self) -> bool:
        return self._files.isDirectory(self._path)

    @_file_call
    def child_names(self) -> list[str]:
        return [status.getPath().getName() for status in self._files.listStatus(self._path)]

    def entries(self) -> Iterator[tuple[str, int]]:
        """Yield the relative path and the size in bytes of all that a folder holds, at any depth.

        The path of a folder ends in a slash. Links are not followed, and Hadoop's checksum files
        are left out.
        """
        children = [child for child in self._children() if not _CHECKSUM.fullmatch(child[0])]
        for name, is_folder, size in children:
            yield (f"{name}/", 0) if is_folder else (name, size)
        for name, is_folder, _ in children:
            if is_folder:
                yield from ((f"{name}/{path}", size) for path, size in (self / name).entries())

    def matches(self) -> list[str]:
        """Return the absolute paths that Spark reads for this one, which may be a glob."""
        try:
            found = self._files.globStatus(self._files.makeQualified(self._path))
        except SPARK_ERRORS as error:
            raise InputError(f"cannot read {self}: {cause_of(error)}") from None
        return [status.getPath().toString() for status in found or []]

    def covers(self, other: Self) -> bool:
        """Return whether this path or glob names `other` or a folder above it, existing or not."""
        hadoop: Any = self._spark._jvm.org.apache.hadoop.fs  # type: ignore[union-attr]
        wanted = real_parts(other.absolute)
        for pattern in hadoop.GlobExpander.expand(self.absolute):  # Braces may hold slashes.
            parts = pattern.split("/")
            fixed = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
            start, globs = real_parts("/".join(parts[:fixed]) + "/"), parts[fixed:]
            names = wanted[len(start) : len(start) + len(globs)]
            if wanted[: len(start)] == start and len(names) == len(globs):
                pairs = zip(globs, names, strict=True)
                if all(hadoop.GlobPattern(glob).matches(name) for glob, name in pairs):
                    return True
        return False

    @_file_call
    def digest(self) -> str:
        """Return the SHA-256 of a file, which the JVM reads without handing it to Python."""
        jvm: Any = self._spark._jvm
        with closing(self._unchecked().open(self._path)) as stream:
            return jvm.org.apache.commons.codec.digest.DigestUtils.sha256Hex(stream)

    @_file_call
    def make_folder(self) -> None:
        if not self._files.mkdirs(self._path):
            raise StorageError(f"cannot make {self}")

    @_file_call
    def read_bytes(self) -> bytes:
        if not self.exists():
            raise FileNotFoundError(str(self))
        with closing(self._unchecked().open(self._path)) as stream:
            return b"".join(iter(lambda: bytes(stream.readNBytes(_PIECE_BYTES)), b""))

    @_file_call
    def head(self, size: int) -> bytes:
        """Return the first bytes, decompressed as Spark would."""
        jvm: Any = self._spark._jvm
        codecs = jvm.org.apache.hadoop.io.compress.CompressionCodecFactory(self._files.getConf())
        codec = codecs.getCodec(self._path)
        with closing(self._files.open(self._path)) as stream:
            return bytes((codec.createInputStream(stream) if codec else stream).readNBytes(size))

    @_file_call
    def write_bytes(self, content: bytes) -> None:
        with closing(self._unchecked().create(self._path)) as stream:
            for start in range(0, len(content), _PIECE_BYTES):
                stream.write(content[start : start + _PIECE_BYTES])

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    @_file_call
    def rename(self, target: Self) -> None:
        """Move to a path that is free. Stores differ in what they do with one that is taken."""
        if target.exists() or not self._files.rename(self._path, target._path):
            raise StorageError(f"cannot rename {self} to {target}")

    @_file_call
    def unlink(self) -> None:
        """Delete the path with all that it holds. It may be absent."""
        self._files.delete(self._path, True)

    @_file_call
    def _children(self) -> list[tuple[str, bool, int]]:
        """Return the name of each child, whether it is a folder, and its size."""
        if local := self.local:
            return [
                (path.name, path.is_dir() and not path.is_symlink(), path.lstat().st_size)
                for path in sorted(local.iterdir())
            ]
        listed = self._files.listStatus(self._path)
        return [(s.getPath().getName(), s.isDirectory(), s.getLen()) for s in listed]

    def _unchecked(self) -> Any:
        """Return the file system without checksum files, which make edited files unreadable."""
        jvm: Any = self._spark._jvm
        checked = jvm.org.apache.hadoop.fs.ChecksumFileSystem._java_lang_class
        return self._files.getRawFileSystem() if checked.isInstance(self._files) else self._files


class RemotePath:
    """A path under Spark Connect, which reaches files only by jobs. A "file" is a folder."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark, self._path = spark, path

    def __str__(self) -> str:
        return self._path

    def entries(self) -> Iterator[tuple[str, int]]:
        """Do as `HadoopPath.entries`, but only for files that Spark does not take for hidden."""
        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", True)
        try:
            files = reader.load(_literal(self._path)).select("path", "length").collect()
        except SPARK_ERRORS as error:
            if "PATH_NOT_FOUND" in str(error):
                return
            raise OSError(cause_of(error)) from None
        # Only the server knows the absolute path. In a saved stage, it ends where metadata begins.
        paths = [unquote(file.path) for file in files]
        roots = (path.rpartition("/metadata/")[0] for path in paths if "/metadata/" in path)
        root = min(roots, key=len, default="")
        for path, file in zip(paths, files, strict=True):
            yield path.removeprefix(f"{root}/") if root else path, file.length

    def read_bytes(self) -> bytes:
        try:
            pieces = self._spark.read.schema(_PIECES).parquet(self._path).toArrow()
        except SPARK_ERRORS as error:
            kind = FileNotFoundError if _ABSENT_OR_TORN.search(str(error)) else OSError
            raise kind(cause_of(error)) from None
        return b"".join(pieces.sort_by("start")["piece"].to_pylist())

    @_file_call
    def write_bytes(self, content: bytes) -> None:
        starts = range(0, len(content), _PIECE_BYTES)
        pieces = [(start, content[start : start + _PIECE_BYTES]) for start in starts]
        self._spark.createDataFrame(pieces, _PIECES).write.parquet(self._path, "overwrite")

    @_file_call
    def unlink(self) -> None:
        from pyspark.ml.connect.readwrite import RemoteMLWriter

        RemoteMLWriter.handleOverwrite(self._path, True)


def path_on(spark: SparkSession, path: str) -> HadoopPath | RemotePath:
    return RemotePath(spark, path) if is_connect(spark) else HadoopPath(spark, path)


def real_parts(uri: str) -> tuple[str, ...]:
    """Return the host and the names that lead to an absolute path, however it is spelt.

    Links are resolved. The scheme and the port are left out, since one store can have several.
    """
    found = _URI.fullmatch(uri)
    assert found, uri
    scheme, host, path = found.groups("")
    if scheme == "file":
        return ("", *Path(os.path.realpath(path)).parts[1:])
    return (host.lower() or scheme, *filter(None, path.split("/")))


def check_arrived(spark: SparkSession, path: str) -> None:
    """Raise if a local folder that Spark has just written got no files from the executors.

    Each executor takes a `file:` path for one on its own disk, and Spark still reports success.
    """
    if is_connect(spark) or not (local := HadoopPath(spark, path).local):
        return
    if not any(local.glob("part-*")):
        raise InputError(
            f"the executors wrote {path} to their own disks. Name a path that all machines share, "
            "such as one on hdfs:// or s3a://."
        )


def refuse_unless_stage(spark: SparkSession, path: str) -> None:
    """Raise if the path holds anything but a saved stage, since saving over it deletes it."""
    folder = path_on(spark, path)
    if isinstance(folder, HadoopPath) and not folder.is_folder():
        names = [folder.name] if folder.exists() else []
    else:
        names = []
        for name, _ in folder.entries():  # A data set may be too large to list to its end.
            names.append(name)
            if not _STAGE_ENTRY.fullmatch(name):
                break
    if not names:
        return
    if _STAGE_ENTRY.fullmatch(names[-1]):
        with suppress(ValueError, LookupError, TypeError, *SPARK_ERRORS):
            (line,) = spark.read.text(f"{_literal(path)}/metadata").head(1)
            if json.loads(line[0])["class"]:
                return
    raise InputError(
        f"{path} already exists, and is not just a saved model or estimator: it has "
        f"{names[-1]}. Name another path, or remove this one yourself."
    )


@contextmanager
def replacing(
    folder: HadoopPath, names: Sequence[str], check: Callable[[], None] = lambda: None
) -> Iterator[HadoopPath]:
    """Yield a scratch folder in which to write `names`; they move to `folder` on success.

    Entering proves that the results can be written, so enter before any long work. `check` may
    raise to stop it, on entering and again before the move; the scratch folder is then kept.
    """
    check()
    folder_is_new = not folder.exists()
    scratch = folder / f"incomplete-{uuid.uuid4().hex[:8]}"
    try:
        scratch.make_folder()
    except StorageError as error:
        raise InputError(f"cannot write in {folder}: {error}") from None
    try:
        yield scratch
    except BaseException:
        with suppress(StorageError):  # It must not hide the first failure.
            scratch.unlink()
            if folder_is_new and not folder.child_names():
                folder.unlink()
        raise
    check()  # Another run may have finished meanwhile.
    with ExitStack() as undo:  # Should a rename fail, the scratch folder keeps the new results.
        for name in names:
            new, result, earlier = scratch / name, folder / name, scratch / f"earlier-{name}"
            if result.exists():
                undo.callback(_move_back, earlier, result)
                result.rename(earlier)
            undo.callback(_move_back, result, new)
            new.rename(result)
            (folder / f".{name}.crc").unlink()  # A stale checksum would make the file unreadable.
        undo.pop_all()
    scratch.unlink()


def _move_back(moved: HadoopPath, origin: HadoopPath) -> None:
    """Undo a rename, however far it got. An object store copies each file, and then deletes it."""
    if not moved.exists():
        return
    if not origin.exists():
        moved.rename(origin)
        return
    if moved.is_folder():
        for name in moved.child_names():
            _move_back(moved / name, origin / name)
    moved.unlink()


def _literal(path: str) -> str:
    """Escape wildcards, since Spark's readers take every path for a glob."""
    return _WILDCARD.sub(r"\\\g<0>", path)
