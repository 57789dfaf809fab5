"""Messages are named arrays of numbers. They are encoded without pickle, as follows.

    header length (8 bytes) | header: JSON [[name, dtype, shape], ...] | each array's bytes

Every part is padded to 8 bytes, so that decoded arrays are aligned views of the buffer. A fit
sends the same few headers again and again, so the latest are kept, both written and parsed.
"""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

Message = dict[str, np.ndarray]
Merge = Callable[[Message, Message], Message]  # It may consume both.
_Layout = tuple[tuple[str, np.dtype, tuple[int, ...]], ...]  # each array's name, type and shape

_WORD = 8
_KEPT_HEADERS = 256
_COPIED_BYTES = 1 << 14  # Below this, a copy is cheaper than a part of its own.
_CODES = {
    np.dtype(code): np.dtype(code).str
    for code in ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def size_of(message: Message) -> int:
    return sum([array.nbytes for array in message.values()])


def add_into(total: Message, other: Message) -> Message:
    """Merge two answers that hold sums. `total` is consumed."""
    if _layout(total) != _layout(other):
        raise ValueError(f"answers differ in shape: {_layout(total)} and {_layout(other)}")
    for name, array in total.items():
        array += other[name]
    return total


def with_prefix(prefix: str, message: Message) -> Message:
    """Name a message's arrays so that it can travel inside another."""
    return {f"{prefix}.{name}": array for name, array in message.items()}


def under_prefix(prefix: str, message: Message) -> Message:
    """Return the message that `with_prefix` put inside this one."""
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in message.items() if name.startswith(start)}


def as_json(value: Any) -> np.ndarray:
    """Encode plain Python values as an array for a message."""
    return np.frombuffer(json.dumps(value, default=np.generic.item).encode(), np.uint8)


def from_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def as_text(value: object) -> np.ndarray:
    return np.frombuffer(str(value).encode(errors="replace"), np.uint8)


def from_text(array: np.ndarray) -> str:
    return array.tobytes().decode(errors="replace")


def encode(message: Message) -> list[memoryview]:
    """Return the buffers to write in turn. Small arrays are joined; large ones are not copied."""
    joined, parts = bytearray(_header(_layout(message))), []
    for array in message.values():
        if (size := array.nbytes) < _COPIED_BYTES:
            joined += array.tobytes()
        else:
            parts += [memoryview(joined)] if joined else []
            parts.append(np.ascontiguousarray(array).data.cast("B"))
            joined = bytearray()
        if size % _WORD:
            joined += bytes(-size % _WORD)
    return [*parts, memoryview(joined)] if joined else parts


def decode(buffer: np.ndarray) -> Message:
    """Read a message from a uint8 array. Anything malformed is a ValueError."""
    content = buffer.data
    try:
        arrays, length = _parse(bytes(content[: _header_end(content)]))
        if length != len(content):
            raise ValueError("a message's length disagrees with its header")
        return {name: np.ndarray(shape, kind, buffer, start) for name, kind, shape, start in arrays}
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError("malformed message header") from error


def _layout(message: Message) -> _Layout:
    return tuple([(name, array.dtype, array.shape) for name, array in message.items()])


@lru_cache(_KEPT_HEADERS)
def _header(layout: _Layout) -> bytes:
    """Return all that comes before the first array."""
    text = json.dumps([(name, _CODES[dtype], shape) for name, dtype, shape in layout]).encode()
    return len(text).to_bytes(_WORD, "little") + text + bytes(-len(text) % _WORD)


@lru_cache(_KEPT_HEADERS)
def _parse(header: bytes) -> tuple[list[tuple[str, np.dtype, list[int], int]], int]:
    """Return each array's name, type, shape and offset, and the whole message's length."""
    arrays, end = [], _header_end(header)
    for name, code, shape in json.loads(header[_WORD:]):
        if code not in _DTYPES or not all(isinstance(n, int) and n >= 0 for n in shape):
            raise ValueError(f"no array has type {code} and shape {shape}")
        end += -end % _WORD
        arrays.append((name, _DTYPES[code], shape, end))
        end += math.prod(shape) * _DTYPES[code].itemsize
    return arrays, end + -end % _WORD


def _header_end(content: bytes | memoryview) -> int:
    return _WORD + int.from_bytes(content[:_WORD], "little")
