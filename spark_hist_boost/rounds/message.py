"""What travels in a round: named arrays of numbers, and their pickle-free form as bytes.

    header length (8 bytes) | header: JSON [[name, dtype, shape], ...] | each array's bytes

Every part is padded to 8 bytes, so that decoded arrays are aligned views of the buffer.
"""

import json
import math

import numpy as np

Message = dict[str, np.ndarray]

_WORD = 8
_DTYPES = {np.dtype(code).str for code in ["?", "u1", "u2", "u4", "u8", "i4", "i8", "f4", "f8"]}


def size_of(message: Message) -> int:
    return sum(array.nbytes for array in message.values())


def add_into(total: Message, other: Message) -> Message:
    """Merge two answers that hold sums. `total` is consumed."""
    if layout_of(total) != layout_of(other):
        raise ValueError(f"answers differ in shape: {layout_of(total)} and {layout_of(other)}")
    for name, array in total.items():
        array += other[name]
    return total


def with_prefix(prefix: str, message: Message) -> Message:
    """Name a message's arrays so that it can travel inside another."""
    return {f"{prefix}.{name}": array for name, array in message.items()}


def under_prefix(prefix: str, message: Message) -> Message:
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in message.items() if name.startswith(start)}


def layout_of(message: Message) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, array.dtype.str, array.shape) for name, array in message.items()]


def encode(message: Message) -> list[memoryview]:
    """The parts to write one after another. Arrays are not copied."""
    header = json.dumps(layout_of(message)).encode()
    contents = [
        np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in message.values()
    ]
    parts = [memoryview(len(header).to_bytes(_WORD, "little"))]
    for part in (memoryview(header), *(content.data for content in contents)):
        parts += [part, memoryview(bytes(-part.nbytes % _WORD))]
    return [part for part in parts if part.nbytes]


def decode(buffer: np.ndarray) -> Message:
    """Read a message from a uint8 array. Anything malformed is a ValueError."""
    end = _WORD + int.from_bytes(buffer[:_WORD].tobytes(), "little")
    message = {}
    try:
        for name, dtype, shape in json.loads(buffer[_WORD:end].tobytes()):
            if dtype not in _DTYPES or min(shape, default=0) < 0:
                raise ValueError(f"no array has type {dtype} and shape {shape}")
            start = end + -end % _WORD
            end = start + math.prod(shape) * np.dtype(dtype).itemsize
            message[name] = buffer[start:end].view(dtype).reshape(shape)
    except (TypeError, RecursionError) as error:
        raise ValueError("malformed message header") from error
    if end + -end % _WORD != len(buffer):
        raise ValueError("a message's length disagrees with its header")
    return message
