import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli.columns import Kind
from spark_hist_boost.cli.labels import infer_task_name


def test_the_task_is_inferred_only_where_it_is_plain():
    for labels in ([0.5, 900.0], [0, 1, 2], [1.0, 2.0, 3.0]):
        assert infer_task_name(labels, Kind.NUMBER) == "classification"
    for labels in ([0.0, 0.5, 1.0], list(range(51))):
        assert infer_task_name(labels, Kind.NUMBER) == "regression"
    with pytest.raises(InputError, match="pass --task"):
        infer_task_name([3, 4, 5, 8], Kind.NUMBER)
