"""A model's features are found in frames, tables, matrices and rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from pyspark.ml.linalg import Vectors

from spark_hist_boost.errors import InputError
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import InputSchema
from tests.serving.test_conversion import matrix


def test_a_frames_columns_are_found_by_name():
    reader = FeatureReader(InputSchema(2, ["a", "b"], []))

    def rows(*names):
        frame = pd.DataFrame([range(len(names))], columns=names)
        return matrix(LocalReader(reader).read_rows(frame)).tolist()

    assert rows("B ", "c", "c", "A", "a") == [[4, 0]]
    table = pa.table({"b": [1], "a": [2]})
    for data in table, table.to_pylist(), {"b": 1, "a": 2}:
        assert matrix(LocalReader(reader).read_rows(data)).tolist() == [[2, 1]]
    with pytest.raises(InputError, match="several columns named 'a'"):
        rows("a", "b", "a")
    with pytest.raises(InputError, match="lacks the features 'b'"):
        rows("a", "B", " b")


def test_columns_beside_their_vectors_must_hold_the_same_values():
    reader = FeatureReader(InputSchema(2, ["a", "b"], []))
    frame = pd.DataFrame({"a": [5], "b": [7], "features": [Vectors.dense(7, 5)]})
    assert matrix(LocalReader(reader).read_rows(frame)).tolist() == [[5, 7]]
    with pytest.raises(InputError, match="both as columns and in 'features'"):
        LocalReader(reader).read_rows(frame.assign(a=1))


def test_sparse_rows_in_any_form():
    reader, x = FeatureReader(InputSchema(3, [], [])), np.array([[0, 2.0, 0], [1, 0, 3]])
    vectors = pd.DataFrame({"id": 0, "features": [Vectors.sparse(3, {1: 2}), Vectors.dense(x[1])]})
    for data in scipy.sparse.csc_matrix(x), vectors, x.tolist(), pd.DataFrame(x):
        np.testing.assert_equal(matrix(LocalReader(reader).read_rows(data)), x)


def test_a_frame_without_rows_has_no_features():
    with_vector = FeatureReader(InputSchema(3, ["a", "v"], [0], [0, 2]))
    for reader in with_vector, FeatureReader(InputSchema(3, [], [])):
        frame = pd.DataFrame(columns=["a", "v", "features", "other"])
        assert matrix(LocalReader(reader).read_rows(frame)).shape == (0, 3)
