import numpy as np
import pytest

from spark_hist_boost import InputError
from spark_hist_boost.data.labels import MAX_CLASSES, ClassWeights, class_list
from tests.local import chunked


@pytest.mark.parametrize(
    ("seen", "classes"),
    [
        ([0.0], [0, 1]),
        ([1.0], [0, 1]),
        ([-1.0], [-1, 1]),
        ([-1.0, 1.0], [-1, 1]),
        ([-1.0, 0.0, 1.0], [-1, 0, 1]),
        ([2.0, 3.0, 5.0], [0, 1, 2, 3, 4, 5]),
        ([0.5, 2024.0], [0.5, 2024]),
        (["a", "b"], ["a", "b"]),
    ],
)
def test_classes(seen, classes):
    assert class_list(seen, 100, "y") == classes


@pytest.mark.parametrize(
    "seen", [[9.99, 19.99, 5.0], [1e5, 2e5, 3e5], list(np.arange(100.0)), list(map(str, range(80)))]
)
def test_prices_and_ids_are_no_classes(seen):
    with pytest.raises(InputError, match=r"'y' has .* ids or amounts"):
        class_list(sorted(seen), 100, "y")


@pytest.mark.parametrize("distinct", [1, 7, 70_000])
def test_each_class_has_the_weight_of_its_rows(distinct):
    places = np.arange(80_000)
    labels, weights = places * 11.0 % distinct, places % 5 + 0.5
    (rows,) = chunked(np.zeros((len(labels), 1)), labels, weights)
    counted = labels[: min(distinct, MAX_CLASSES + 1)]
    totals = np.bincount(labels.astype(int), weights)
    assert ClassWeights.of(rows).by_label == {label: totals[int(label)] for label in counted}
