import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from spark_hist_boost.data.dataset import LocalDataset
from spark_hist_boost.data.derived import Derived, TargetEncoding
from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.rows import LABEL, read_rows
from spark_hist_boost.data.stats import Profiler, Schema, StatsCollector
from spark_hist_boost.serving.conversion import FeatureReader
from spark_hist_boost.serving.drift import check
from spark_hist_boost.serving.local import LocalReader
from spark_hist_boost.serving.schema import UNKNOWN, InputSchema
from spark_hist_boost.trees.model.ensemble import Ensemble, TreeNode
from tests.local import chunked

NAN = np.nan
TRAINING = pd.DataFrame(
    {
        "x": [1.0, 2.0, 3.0, NAN] * 5,
        "used": ["a", "b", "b", "rare", None] * 4,
        "unused": ["p", "q"] * 10,
    }
)
LATER = pd.DataFrame(
    {
        "x": [0.0, 1.0, 3.0, np.inf, NAN],
        "used": ["a", "B ", "rare", "new", None],
        "unused": ["p", "Q", "new", None, None],
    }
)


def stats_of(dataset, categorical=()):
    collector = StatsCollector(Schema(categorical=categorical), LabelMean, Profiler(categorical, 8))
    return collector.conclude(dataset.aggregate(collector))


def reader_of(frame, vocabularies, categorical=(), parts=1, **fields):
    """Return the reader of a model that was trained on `frame`, and then saved and loaded."""
    batch = pa.RecordBatch.from_pandas(frame.assign(**{LABEL: 0.0}), preserve_index=False)
    cuts = np.linspace(0, len(frame), parts + 1).astype(int)
    chunks = [rows for start, stop in pairwise(cuts) for rows in read_rows([batch[start:stop]])]
    text = [slot for slot, name in enumerate(frame) if frame[name].dtype == object]
    categorical = sorted([*text, *categorical])
    schema = InputSchema(frame.shape[1], list(frame), text, categorical=categorical, **fields)
    schema = schema.profiled(stats_of(LocalDataset(chunks), categorical), vocabularies)
    saved = json.loads(json.dumps(schema.to_state(), allow_nan=False))
    assert InputSchema.from_state(saved) == schema
    return FeatureReader(InputSchema.from_state(saved), vocabularies)


def checked(reader, rows):
    return check(reader, LocalReader(reader).read_rows(rows))


def test_the_shares_stand_beside_those_of_training():
    reader = reader_of(TRAINING, {1: pa.array(["a", "b"])})
    expected = {
        "feature": [0, 1, 2],
        "featureName": ["x", "used", "unused"],
        "missing": [0.2, 0.2, 0.4],
        "trainingMissing": [0.25, 0.2, 0.0],
        "unknown": [0.0, 0.4, 0.2],
        "trainingUnknown": [0.0, 0.2, 0.0],
        "outOfRange": [0.4, 0.0, 0.0],
        "min": [0.0, NAN, NAN],
        "max": [np.inf, NAN, NAN],
        "trainingMin": [1.0, NAN, NAN],
        "trainingMax": [3.0, NAN, NAN],
    }
    pd.testing.assert_frame_equal(checked(reader, LATER), pd.DataFrame(expected))


def test_a_model_without_a_profile_gives_what_it_knows():
    reader = reader_of(TRAINING, {1: pa.array(["a", "b"])})
    table = checked(replace(reader, schema=replace(reader.schema, profile=None)), LATER)
    np.testing.assert_array_equal(table["missing"], [0.2, 0.2, 0.4])
    np.testing.assert_array_equal(table["unknown"], [0.0, 0.4, NAN])
    np.testing.assert_array_equal(table["outOfRange"], [NAN, 0.0, 0.0])
    np.testing.assert_array_equal(table["min"], [0.0, NAN, NAN])
    assert table.filter(like="training").isna().all(axis=None)


def test_a_column_whose_trees_were_cut_off_falls_back_on_the_categories_of_training():
    table = checked(replace(reader_of(TRAINING, {1: pa.array(["a", "b"])}), vocabularies={}), LATER)
    assert table.loc[1, ["unknown", "trainingUnknown"]].tolist() == [0.2, 0.0]


def test_a_category_with_a_target_statistic_is_known():
    encoding = TargetEncoding(1, pa.array(["b", "rare"]), np.zeros((3, 1)))
    nodes = [TreeNode(0, 0, 1, 1, 3, threshold=0.0), TreeNode(0, 0, 1, 1), TreeNode(0, 1, 1, 1)]
    ensemble = Ensemble.of(nodes, np.zeros(1), {}).deriving(Derived(3, [encoding]))
    schema = reader_of(TRAINING, ensemble.known_categories).schema
    table = checked(FeatureReader.of_trees(schema, ensemble), LATER)
    assert table.loc[1, ["unknown", "trainingUnknown"]].tolist() == [0.4, 0.2]


def test_the_code_that_an_indexer_gives_to_new_values_is_unknown():
    codes, nominal = pd.DataFrame({"code": [0.0, 1.0, 1.0, 2.0]}), {0: ["a", "b", UNKNOWN]}
    reader = reader_of(codes, {0: pa.array([0.0, 1.0, 2.0])}, [0], nominal=nominal)
    table = checked(reader, np.array([[0.0], [2.0], [2.0], [7.0], [NAN]]))
    assert table.loc[0, ["missing", "unknown", "trainingUnknown"]].tolist() == [0.2, 0.6, 0.25]


def test_any_value_is_new_to_a_column_that_was_empty():
    empty = pd.DataFrame({"x": [NAN, NAN], "text": pd.array([None, None], "string[pyarrow]")})
    schema = InputSchema(2, list(empty), [1])
    batch = pa.RecordBatch.from_pandas(empty.assign(**{LABEL: 0.0}))
    reader = FeatureReader(schema.profiled(stats_of(LocalDataset([*read_rows([batch])]), [1])))
    table = checked(reader, pd.DataFrame({"x": [0.0, NAN], "text": ["a", None]}))
    assert table["outOfRange"].tolist() == [0.5, 0.0]
    assert table["unknown"].tolist() == [0.0, 0.5]
    assert table["trainingMissing"].tolist() == [1.0, 1.0]
    assert table["trainingMin"].isna().all()


def test_the_profile_is_small_keeps_no_ids_and_ignores_the_partitions():
    rng = np.random.default_rng(0)
    words = [f"user{number}" for number in [*range(20_000), *rng.integers(0, 100, 5000)]]
    frame = pd.DataFrame({"id": words, "x": rng.normal(size=len(words)), "inf": np.inf})
    reader = reader_of(frame, {})
    assert reader.schema == reader_of(frame.sample(frac=1, random_state=0), {}, parts=7).schema
    assert set(reader.schema.profile.categories[0].commonest) == set(words[:100])
    table = checked(reader, frame)
    assert table.loc[0, "unknown"] == table.loc[0, "trainingUnknown"] == 19_900 / 25_000


def test_the_rest_of_a_billion_slots_is_one_row():
    x, spread = np.array([[1.0, 2.0, 3.0], [1.0, 0.0, 4.0]]), 333_333_333
    schema = InputSchema(3 * spread, [], []).profiled(stats_of(chunked(x, sparse=spread)))
    later = np.array([[0.0, 5.0, 9.0], [1.0, NAN, NAN], [1.0, 0.0, 0.0], [1.0, 4.0, 0.0]])
    (rows,) = chunked(later, sparse=spread)
    table = check(FeatureReader(schema), rows.features).set_index("featureName")
    assert len(table) == 2049
    columns = ["missing", "outOfRange", "max", "trainingMax"]
    assert table.loc["f0", columns].tolist() == [0.0, 0.25, 1.0, 1.0]
    assert table.loc["f2048 to f999999998", columns].tolist() == [0.25, 0.25, 9.0, 4.0]


def test_no_rows_have_no_shares():
    table = checked(reader_of(TRAINING, {}), TRAINING[:0])
    assert table[["missing", "unknown", "outOfRange"]].isna().all(axis=None)
    assert table.loc[0, "trainingMax"] == 3


@pytest.mark.parametrize("sizes", [(1, 1), (99, 1), (-1, -3)])
def test_a_profile_of_other_features_is_refused(sizes):
    state = reader_of(TRAINING, {}).schema.to_state()
    with pytest.raises(ValueError, match="profile"):
        InputSchema.from_state(
            state | {"profile": state["profile"] | {"spans": [[*sizes, 0, 1, 0]]}}
        )
