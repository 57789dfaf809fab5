import numpy as np
import pyarrow as pa

from spark_hist_boost.data.hashing import hash_strings
from spark_hist_boost.data.rows import read_rows
from tests.local import chunked, sparse_vectors


def read(vectors):
    (rows,) = read_rows([pa.record_batch({"x": vectors, "label": np.zeros(len(vectors))})])
    return rows


def test_dense_sparse_mixed_and_sliced_vectors_read_alike():
    x = np.zeros((6, 40))
    x[[0, 1, 1, 3, 4, 5], [3, 0, 39, 7, 7, 2]] = [0.1, np.nan, -2, 1e300, 3, 4]
    sparse = sparse_vectors(x)
    dense = pa.array([{"type": 1, "values": row} for row in x], sparse.type)
    mixed = pa.concat_arrays([sparse[:2], dense[2:3], sparse[3:]])
    expected = read(pa.array(list(x[1:])))
    for vectors in sparse, dense, mixed:
        rows = read(vectors[1:])
        np.testing.assert_array_equal(rows.features.numbers.columns(np.arange(40), 0, 5), x[1:])
        np.testing.assert_array_equal(rows.hashes, expected.hashes)
    assert len(set(expected.hashes)) == 5


def test_a_rows_hash_covers_its_slots_label_and_weight():
    x = np.array([[1.0, 2], [2, 1], [1, 2], [1, 2], [1, 2]])
    (rows,) = chunked(x, np.array([0.0, 0, 1, 0, -0.0]), np.array([1.0, 1, 1, 2, 1]))
    assert len(set(rows.hashes[:4])) == 4
    assert rows.hashes[4] == rows.hashes[0]


def test_a_strings_hash_does_not_depend_on_its_neighbours():
    words = ["a\0x", "a\0y", "", "\0", None]
    alone = [hash_strings(pa.array([word], pa.string()))[0] for word in words]
    assert hash_strings(pa.array(words[:4])).tolist() == alone[:4]
    assert len(set(alone)) == 5


def test_a_row_of_weight_zero_needs_no_label():
    (rows,) = chunked(np.ones((2, 1)), np.array([np.nan, 1]), np.array([0.0, 1]))
    assert rows.labels.to_pylist() == [1]


def test_a_large_batch_is_cut_without_losing_rows():
    x = np.arange(3_000_000.0).reshape(-1, 3)
    chunks = list(chunked(x))
    assert len(chunks) > 2
    np.testing.assert_array_equal(np.vstack([rows.features.numbers.values for rows in chunks]), x)
