import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from spark_hist_boost import InputError
from spark_hist_boost.collective import checkpoints as module
from spark_hist_boost.collective.checkpoints import FILE_NAMES, Checkpoints
from spark_hist_boost.losses.classification import LogisticLoss
from tests.linear.local import fit_linear, linear_sample
from tests.spark.faults import after_iteration
from tests.trees.variants import NAMES, fit_variant, variant

SAVED = Path(__file__).parent / "saved" / "format-1"
LINEAR = {
    "lbfgs": {"reg_param": 0.01},
    "owlqn": {"reg_param": 0.01, "elastic_net_param": 0.5},
    "sgd": {"solver": "sgd"},
}


class Killed(BaseException):
    pass


def kill():
    raise Killed


def in_folder(folder, **identity):
    return Checkpoints([folder / name for name in FILE_NAMES], 1, {"seed": 0} | identity)


def interrupt(fit, folder, iteration=2):
    with pytest.raises(Killed), after_iteration(iteration, kill):
        fit(checkpoints=in_folder(folder))


def linear(name):
    return partial(fit_linear, *linear_sample(), max_iter=8, **LINEAR[name])


@pytest.mark.parametrize("learner", ["data", "column"])
@pytest.mark.parametrize("name", NAMES)
def test_trees_go_on_from_a_checkpoint(name, learner, tmp_path):
    fit = partial(fit_variant, name, tree_learner=learner)
    interrupt(fit, tmp_path)
    resumed, whole = fit(checkpoints=in_folder(tmp_path)), fit()
    assert resumed.same_as(whole)
    assert resumed.traffic.rounds < whole.traffic.rounds
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", LINEAR)
def test_logistic_regression_goes_on_from_a_checkpoint(name, tmp_path):
    interrupt(linear(name), tmp_path, 4)
    resumed, whole = linear(name)(checkpoints=in_folder(tmp_path)), linear(name)()
    np.testing.assert_array_equal(resumed.matrix, whole.matrix)
    assert resumed.history == whole.history
    assert resumed.traffic.rounds < whole.traffic.rounds


@pytest.mark.parametrize("kept", [0, 20, 1000, -1])
def test_a_half_written_checkpoint_is_passed_over(tmp_path, kept, caplog):
    fit = partial(fit_variant, "huber")
    interrupt(fit, tmp_path)
    newest = tmp_path / FILE_NAMES[1]
    newest.write_bytes(newest.read_bytes()[:kept])
    with caplog.at_level("INFO"):
        assert fit(checkpoints=in_folder(tmp_path)).same_as(fit())
    assert "checkpoint-a, after 1 iterations" in caplog.text


@pytest.mark.parametrize("content", [b"mine", b"a,b\n" * 50, bytes(range(255, 0, -1))])
def test_another_file_of_a_checkpoints_name_is_refused_and_kept(tmp_path, content):
    (tmp_path / FILE_NAMES[1]).write_bytes(content)
    with pytest.raises(InputError, match="is no checkpoint"):
        fit_variant("huber", checkpoints=in_folder(tmp_path))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]


def test_another_fits_checkpoint_is_refused_and_kept(tmp_path, monkeypatch):
    fit = partial(fit_variant, "huber")
    interrupt(fit, tmp_path)
    before = [file.read_bytes() for file in tmp_path.iterdir()]
    with pytest.raises(InputError, match="differs in: seed"):
        fit(checkpoints=in_folder(tmp_path, seed=1))
    monkeypatch.setattr(module, "FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="newer"):
        fit(checkpoints=in_folder(tmp_path))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == before


def test_format_1_still_resumes(tmp_path, caplog):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    with caplog.at_level("INFO"):
        trees = fit_variant("validation", checkpoints=in_folder(tmp_path / "trees"))
        for name in ("lbfgs", "sgd"):
            resumed = linear(name)(checkpoints=in_folder(tmp_path / name))
            np.testing.assert_allclose(resumed.matrix, linear(name)().matrix, rtol=1e-6)
    # The saved trees stay, and later ones follow today's rules. So the losses are worked out anew.
    saved, _ = variant("validation")
    x, y, held_out, weights, offsets = saved.values()
    scores, labels = (trees.scores(x) + offsets)[:, ~held_out], y[~held_out]
    losses = LogisticLoss().derivatives(scores, labels).losses
    history = trees.learner.objective_history
    last = np.average(losses, weights=weights[~held_out] * (1 + 1.5 * labels))
    assert (history[2], history[6]) == pytest.approx((0.446474, last), rel=2e-6)
    assert history == pytest.approx(fit_variant("validation").learner.objective_history, rel=0.01)
    assert caplog.text.count("Going on from") == 3


def test_format_2_still_resumes(tmp_path, caplog):
    shutil.copytree(SAVED.with_name("format-2"), tmp_path, dirs_exist_ok=True)
    with caplog.at_level("INFO"):
        resumed = fit_variant("validation", checkpoints=in_folder(tmp_path / "trees"))
    assert "after 2 iterations" in caplog.text
    assert resumed.same_as(fit_variant("validation"))
