"""Messages are named arrays of numbers. They are encoded without pickle, as follows.

    header length (8 bytes) | header: JSON [[name, dtype, shape], ...] | each array's bytes

Every part is padded to 8 bytes, so that decoded arrays are aligned views of the buffer.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

Message = dict[str, np.ndarray]
Merge = Callable[[Message, Message], Message]  # It may consume both.

_WORD = 8
_COPIED_BYTES = 1 << 14  # Below this, a copy is cheaper than a part of its own.
_CODES = {
    np.dtype(code): np.dtype(code).str
    for code in ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def size_of(message: Message) -> int:
    return sum(array.nbytes for array in message.values())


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
    header = json.dumps(_layout(message)).encode()
    joined = bytearray(len(header).to_bytes(_WORD, "little") + header + bytes(-len(header) % _WORD))
    parts = []
    for array in message.values():
        if array.nbytes < _COPIED_BYTES:
            joined += array.tobytes()
        else:
            parts += [memoryview(joined), np.ascontiguousarray(array).data.cast("B")]
            joined = bytearray()
        joined += bytes(-array.nbytes % _WORD)
    return [part for part in (*parts, memoryview(joined)) if part]


def decode(buffer: np.ndarray) -> Message:
    """Read a message from a uint8 array. Anything malformed is a ValueError."""
    end = _WORD + int.from_bytes(buffer[:_WORD].tobytes(), "little")
    message: Message = {}
    try:
        for name, code, shape in json.loads(buffer[_WORD:end].tobytes()):
            if code not in _DTYPES or -1 in shape:  # NumPy refuses other negative lengths.
                raise ValueError(f"no array has type {code} and shape {shape}")
            start = end + -end % _WORD
            message[name] = array = np.ndarray(shape, _DTYPES[code], buffer, start)
            end = start + array.nbytes
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError("malformed message header") from error
    if end + -end % _WORD != len(buffer):
        raise ValueError("a message's length disagrees with its header")
    return message


def _layout(message: Message) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, _CODES[array.dtype], array.shape) for name, array in message.items()]
