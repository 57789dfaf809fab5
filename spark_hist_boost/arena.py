"""Where a shard's large arrays lie: in memory while it lasts, and then in mapped files.

An `Arena` hands out arrays, and counts those in memory against its limit. So whatever is allocated
first stays in memory, and a shard allocates first what it uses most. The files have no name, and go
with the last array that maps them, however the process ends.

Work on a mapped array goes in *sweeps*: piece by piece, while a thread reads the next ones. A
finished piece is unmapped, since YARN counts a process's mapped pages against its container.
"""

import errno
import math
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np

from spark_hist_boost.errors import FitError
from spark_hist_boost.quota import NO_LIMIT

_LARGEST_PIECE = 32 << 20
_PIECES_AHEAD = 2
_MADV_COLD = 20  # Linux's; Python does not name it.
_TOUCHED_EVERY = 512  # bytes; NumPy keeps the GIL for fewer than 500 items

Parts = Callable[[slice], Iterable[np.ndarray]]  # the views that hold a range of rows


class Arena:
    """Allocates for one shard, which may use `limit` bytes of memory and files in `folder`.

    Three fifths of the limit are for arrays. One fifth, `work_bytes`, is for scratch, and the rest
    is for blocks on their way in and for the pieces of a sweep.
    """

    def __init__(self, limit: int = NO_LIMIT, folder: Path | None = None) -> None:
        self.work_bytes, self.piece_bytes = limit // 5, min(limit // 32, _LARGEST_PIECE)
        self._capacity, self._used = 3 * self.work_bytes, 0
        self._folder, self._has_files = folder, False

    @property
    def spare_bytes(self) -> int:
        """The room for one large cache: half the scratch, and all that the arrays have left."""
        return self.work_bytes // 2 + max(self._capacity - self._used, 0)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._used + size <= self._capacity or size <= self.piece_bytes // 8:
            return self._counted(np.zeros(shape, dtype))
        with self._writing(), self._new_file() as file:
            if hasattr(os, "posix_fallocate"):  # Else a full disk would be a SIGBUS, later.
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.writelines(bytes(min(size - at, 1 << 20)) for at in range(0, size, 1 << 20))
            return _mapped(file, shape, dtype)

    def computed(self, function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """Return `function(*arrays)`, for one that works row by row, with no large temporary."""
        empty = function(*(array[:0] for array in arrays))
        out = self.zeros((len(arrays[0]), *empty.shape[1:]), empty.dtype)
        for rows in self.sweep(len(out), rows_of(out, *arrays)):
            out[rows] = function(*(array[rows] for array in arrays))
        return out

    def sweep(self, rows: int, parts: Parts, *, backwards: bool = False) -> Iterator[slice]:
        """Yield ranges of rows whose `parts` make a piece, each once it is read in."""
        whole = list(parts(slice(0, rows)))
        step = max(rows * self.piece_bytes // max(sum(part.nbytes for part in whole), 1), 1)
        pieces = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
        pieces = pieces[::-1] if backwards else pieces
        if not any(map(is_mapped, whole)):
            yield from pieces
            return
        with ThreadPoolExecutor(1) as reader:
            reading = [reader.submit(_read_in, parts(piece)) for piece in pieces[:_PIECES_AHEAD]]
            for piece, later in zip_longest(pieces, pieces[_PIECES_AHEAD:]):
                reading.append(reader.submit(_read_in, parts(later) if later else ()))
                reading.pop(0).result()
                yield piece
                release(*parts(piece))

    def _counted(self, array: np.ndarray) -> np.ndarray:
        self._count(array.nbytes)
        weakref.finalize(array, self._count, -array.nbytes)
        return array

    def _count(self, size: int) -> None:
        self._used += size

    def _new_file(self) -> IO[bytes]:
        self._has_files = True
        return tempfile.TemporaryFile(dir=self._folder)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOMEM:  # A limit on address space, which no disk helps with.
                raise MemoryError(error.strerror) from None
            raise FitError(
                f"A worker's rows do not fit its memory, and it cannot keep them in {self._folder} "
                f"({error.strerror}). Give the executors more memory or local disk, or add some."
            ) from None


class Buffer:
    """Bytes that arrive in parts, until they are taken as one array.

    They move to a file once the arena is half full, since what is made of them needs room too.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena, self._bytes, self.size = arena, bytearray(), 0
        self._file: IO[bytes] | None = None

    def write(self, part: Any) -> None:
        """Append any contiguous buffer."""
        arena, size = self._arena, memoryview(part).nbytes
        self.size += size
        if not size or (not arena._has_files and arena._used + size <= arena._capacity // 2):
            self._bytes += memoryview(part)
            arena._count(size)
            return
        with arena._writing():
            if self._file is None:
                self._file = arena._new_file()
                weakref.finalize(self, _discard, self._file)
                self._file.write(self._take_bytes())
            self._file.write(part)

    def array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Take the bytes as an array."""
        if self._file is not None:
            with self._arena._writing(), self._file as file:
                return _mapped(file, shape, dtype)
        return self._arena._counted(np.ndarray(shape, dtype, self._take_bytes()))

    def _take_bytes(self) -> bytearray:
        content, self._bytes = self._bytes, bytearray()
        self._arena._count(-len(content))
        return content


class Spool:
    """Blocks that wait for their turn, pickled in a `Buffer`."""

    def __init__(self, arena: Arena) -> None:
        self._buffer, self._offsets = Buffer(arena), [0]

    def append(self, block: Any) -> None:
        pickle.dump(block, self._buffer, pickle.HIGHEST_PROTOCOL)
        self._offsets.append(self._buffer.size)

    def drain(self) -> Iterator[Any]:
        """Yield the blocks, once, in the order in which they came."""
        content = self._buffer.array((self._buffer.size,), np.uint8)
        for start, stop in pairwise(self._offsets):
            pickled = content[start:stop]
            yield pickle.loads(pickled.data)
            release(pickled)


def rows_of(*arrays: np.ndarray) -> Parts:
    """Return the `Parts` of arrays whose first axis is the rows."""
    return lambda rows: [array[rows] for array in arrays]


def is_mapped(array: np.ndarray) -> bool:
    return _mapping_of(array) is not None


def release(*arrays: np.ndarray) -> None:
    """Unmap the pages of those arrays that are in files. The system may still cache them."""
    for array in arrays:
        if array.size and (mapping := _mapping_of(array)) is not None:
            first = array.ctypes.data - mapping.address
            extent = int(np.dot(np.subtract(array.shape, 1), array.strides)) + array.itemsize
            lead = first % mmap.PAGESIZE
            if sys.platform == "linux":  # Or the cache would rather drop what was just read ahead.
                with suppress(OSError):
                    mapping.madvise(_MADV_COLD, first - lead, extent + lead)
            mapping.madvise(mmap.MADV_DONTNEED, first - lead, extent + lead)


class _Mapping(mmap.mmap):
    address: int


def _mapped(file: IO[bytes], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    file.flush()
    mapping = _Mapping(file.fileno(), 0)
    array = np.ndarray(shape, dtype, mapping)
    mapping.address = array.ctypes.data
    return array


def _mapping_of(array: Any) -> _Mapping | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _Mapping) else None


def _read_in(parts: Iterable[np.ndarray]) -> None:
    """Touch every page of the parts that are one range of a file."""
    for part in parts:
        if is_mapped(part) and part.flags.c_contiguous:
            part.reshape(-1).view(np.uint8)[::_TOUCHED_EVERY].max(initial=0)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing fails to flush.
        file.close()
