"""What both exports read and add, and what both refuse."""

import pytest

from spark_hist_boost import InputError
from spark_hist_boost.serving.formats.slots import feature_columns
from spark_hist_boost.serving.formats.terms import Column
from spark_hist_boost.serving.schema import InputSchema, Kind
from tests.serving.formats import cases
from tests.serving.formats.cases import make

SCHEMA = InputSchema(5, ["town", "v", "day"], [0], widths=[0, 3, 0], kinds={4: Kind.DATE})


@pytest.mark.parametrize(
    ("given", "ordered"),
    [(["day", "TOWN", "v"], ["TOWN", "v", "day"]), (["city", "v", "when"], ["city", "v", "when"])],
)
def test_columns_are_matched_to_those_of_training(given, ordered):
    town, vector, day = ordered
    expected = [Column(town, Kind.TEXT), Column(vector, Kind.VECTOR, 3), Column(day, Kind.DATE)]
    assert feature_columns(SCHEMA, given, "features") == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (None, "'town' was a string in training"),
        (["town", "day"], "has 5 features, but 'featuresCols' has 2"),
        (["day", "other", "town"], "has the features 'other'"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        feature_columns(SCHEMA, names, "features")


def test_the_outputs_follow_the_params():
    model = make(cases.arrays).model.setPredictionCol("").setProbabilityCol("p")
    assert model._formula().widths == {"p": 2}
    with pytest.raises(InputError, match=r"'X' exists already\. Change probabilityCol"):
        model.setProbabilityCol("X")._formula()
    with pytest.raises(InputError, match="needs an output"):
        model.setProbabilityCol("")._formula()
