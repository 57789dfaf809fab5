import shutil
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_hist_boost import (
    FetchPushLogisticRegressionModel,
    HistBoostClassificationModel,
    InputError,
)

FORMAT_1 = Path(__file__).parent / "saved" / "format-1"
KINDS = {"model": HistBoostClassificationModel, "logistic": FetchPushLogisticRegressionModel}


def probabilities(name, folder):
    model = KINDS[name].loadLocal(folder)
    rows = pd.DataFrame({"x": [0.0, 9.0, 30.0], "word": ["a", "é", None]})
    rows = rows if name == "model" else [[0.5] * model.numFeatures]
    return model.scoreLocal(rows)["probability"].tolist()


@cache
def intact_probabilities(name):
    return probabilities(name, FORMAT_1 / name)


@pytest.mark.parametrize("part", ["metadata", "data"])
@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=100)
@given(
    place=st.randoms(use_true_random=True), noise=st.sampled_from([b"1", b"\0", b"\xff", b"", None])
)
def test_a_damaged_model_is_refused_or_scores_as_before(tmp_path_factory, name, part, place, noise):
    folder = shutil.copytree(
        FORMAT_1 / name, tmp_path_factory.getbasetemp() / name, dirs_exist_ok=True
    )
    (file,) = (folder / part).glob("part-*")
    whole = file.read_bytes()
    cut = place.randrange(len(whole))
    file.write_bytes(whole[:cut] + (b"" if noise is None else noise + whole[cut + 1 :]))
    try:
        found = probabilities(name, folder)
    except InputError:
        return
    assert found == intact_probabilities(name)
