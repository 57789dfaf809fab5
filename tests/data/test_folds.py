import numpy as np
import pytest

from spark_hist_boost.data.folds import Folds, numbered, split_by_content
from spark_hist_boost.data.labels import LabelMean
from spark_hist_boost.data.rows import Rows
from spark_hist_boost.data.stats import Schema
from spark_hist_boost.losses.regression import SquaredLoss
from spark_hist_boost.trees.train.fitting import TrainingSet
from spark_hist_boost.trees.train.objective import Objective
from tests.local import chunked, wide_sample

RANDOM = np.random.default_rng(0)


def folds_of(x, y, parts=3):
    dataset = chunked(x, y, parts=parts)
    data = TrainingSet(dataset, Schema(), LabelMean, 255)
    folds = data.folds(5, "test", 0, Objective.of_numbers(SquaredLoss(), dataset, data.stats))
    return np.concatenate([folds.assign(rows) for rows in dataset])


def test_copies_of_a_row_share_a_fold():
    x, y = RANDOM.normal(size=(1000, 5)), RANDOM.integers(0, 2, 1000) * 1.0
    folds = folds_of(np.tile(x, (5, 1)), np.tile(y, 5)).reshape(5, -1)
    assert (folds == folds[0]).all()
    assert np.bincount(folds[0]).min() > 160


@pytest.mark.parametrize("is_noisy", [False, True])
def test_rows_that_coincide_go_to_every_fold(is_noisy):
    x = np.arange(3000)[:, None] % 3 * 1.0
    y = RANDOM.integers(0, 2, 3000) * 1.0 if is_noisy else x[:, 0]
    folds = folds_of(x, y)
    assert min(np.bincount(folds[value::3]).min() for value in range(3)) > 160


def test_one_very_common_row_goes_to_every_fold():
    x = RANDOM.normal(size=(20_000, 2))
    x[:8000] = 0
    assert np.bincount(folds_of(x, x[:, 0])[:8000]).min() > 1400


@pytest.mark.parametrize("sparse", [False, True])
def test_numbered_folds_do_not_depend_on_where_the_rows_lie(sparse, monkeypatch):
    monkeypatch.setattr("spark_hist_boost.data.folds._JOINED_ROWS", 50)
    x, y = wide_sample(40, 30)
    picks, folds = RANDOM.integers(0, 40, 900), Folds.of(5, "test", 0, numbered=True)

    def content(order, parts, partitions):
        rows = picks[order]
        dataset = chunked(x[rows], y[rows], parts=parts, sparse=sparse, held_out=rows < 4)
        by_partition = zip(*(split_by_content(chunk, partitions) for chunk in dataset), strict=True)
        whole = Rows.joined([chunk for pieces in by_partition for chunk in numbered(pieces)])
        assert whole.validation.row_count == (rows < 4).sum()
        return sorted(
            zip(whole.features.hashes(), whole.occurrences, folds.assign(whole), strict=True)
        )

    expected = content(np.arange(900), 1, 1)
    assert len({row[:2] for row in expected}) == (picks >= 4).sum()
    assert content(RANDOM.permutation(900), 7, 3) == expected
