import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from spark_hist_boost.collective.message import add_into, decode, encode

messages = st.dictionaries(
    st.text(max_size=5),
    arrays.arrays(
        st.sampled_from([np.bool_, np.uint8, np.uint16, np.int32, np.int64, np.float64]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=4),
    ),
    max_size=4,
)


def as_buffer(data):
    return np.frombuffer(data, np.uint8).copy()


@given(messages)
def test_a_message_survives_encoding(message):
    decoded = decode(as_buffer(b"".join(encode(message))))
    assert list(decoded) == list(message)
    for name, array in message.items():
        np.testing.assert_array_equal(decoded[name], array, strict=True)
        assert decoded[name].flags.aligned


def test_large_arrays_keep_their_places_among_small_ones():
    large = np.arange(300_009, dtype=np.uint8).reshape(-1, 3)
    message = {"a": large, "b": np.array(2.5), "c": large[:, 1], "d": large > 9}
    np.testing.assert_equal(decode(as_buffer(b"".join(encode(message)))), message)


@given(messages, st.data())
def test_a_message_cut_short_is_refused(message, data):
    whole = b"".join(encode(message))
    with pytest.raises(ValueError):  # noqa: PT011
        decode(as_buffer(whole[: data.draw(st.integers(0, len(whole) - 1))]))


@pytest.mark.parametrize(
    "header",
    [[["a", "|O", [1]]], [["a", "<i8", [-1]]], [["a", "<i8", "x"]], [["a"]], 7, [[[], "<i8", [1]]]],
)
def test_a_header_that_describes_no_plain_arrays_is_refused(header):
    text = json.dumps(header).encode().ljust(64)
    with pytest.raises(ValueError):  # noqa: PT011
        decode(as_buffer(len(text).to_bytes(8, "little") + text + bytes(8)))


def test_the_bytes_are_those_that_older_checkpoints_hold():
    header = b'[["a", "<i2", [3]], ["b", "<f8", []]]'
    arrays = b"\1\0\2\0\3\0\0\0" + bytes(7) + b"\x40"
    whole = len(header).to_bytes(8, "little") + header + bytes(3) + arrays
    message = {"a": np.array([1, 2, 3], np.int16), "b": np.array(2.0)}
    for _ in range(2):  # The second time, the header is a kept one.
        assert b"".join(encode(message)) == whole
        np.testing.assert_equal(decode(as_buffer(whole)), message)
    with pytest.raises(ValueError, match="length disagrees"):
        decode(as_buffer(whole + bytes(8)))


def test_answers_of_different_shapes_are_not_broadcast_together():
    with pytest.raises(ValueError, match="differ in shape"):
        add_into({"a": np.zeros((2, 3))}, {"a": np.zeros(3)})


@given(messages, st.integers(0, 10_000), st.binary(min_size=1, max_size=3))
def test_a_damaged_message_is_refused_or_stays_within_its_buffer(message, place, noise):
    whole = bytearray(b"".join(encode(message)))
    place %= len(whole)
    whole[place : place + len(noise)] = noise
    try:
        decoded = decode(buffer := as_buffer(whole))
    except ValueError:
        return
    assert all(np.shares_memory(array, buffer) for array in decoded.values() if array.size)
    assert sum(array.nbytes for array in decoded.values()) < len(buffer)
