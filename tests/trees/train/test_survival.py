from functools import partial

import numpy as np
import pytest
from scipy import stats

from spark_hist_boost import InputError
from spark_hist_boost.trees.train import holdout, survival
from tests.collective.test_checkpoints import in_folder, interrupt
from tests.local import Forgetful, workers
from tests.survival import fit, lifetimes

LOSSES = ["aft", "cox"]
X, LABELS, _, MEDIANS = lifetimes(800)
NEW, _, NEW_TIMES, NEW_MEDIANS = lifetimes(10_000, seed=1)
SIGNS = {"aft": 1, "cox": -1}
LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


@pytest.mark.parametrize(
    "settings", [{"max_iter": 100}, pytest.param({"automatic": True}, marks=pytest.mark.slow)]
)
def test_the_quantiles_hold_on_new_rows(settings):
    """Half of the rows are censored, and the true scale is 0.5. The trees' own error adds to it."""
    model = fit(*lifetimes(4000)[:2], "aft", **settings)
    scale = model.learner.problem.loss.scale
    errors = (np.log(NEW_TIMES) - model.scores(NEW)[0]) / scale
    shares = (errors[:, None] < stats.norm.ppf(LEVELS)).mean(axis=0)
    np.testing.assert_allclose(shares, LEVELS, atol=0.035)
    assert 0.5 < scale < 0.6


def test_cox_finds_the_true_hazard_ratio():
    rng = np.random.default_rng(0)
    x, ends = rng.integers(0, 2, (20_000, 1)) * 1.0, rng.exponential(1, 20_000)
    times = rng.exponential(1 / (1 + 2 * x[:, 0])) ** 2
    model = fit(x, np.c_[np.minimum(times, ends), times < ends], "cox", max_iter=10, step_size=1)
    assert np.exp(np.diff(model.scores(np.array([[0.0], [1.0]])))) == pytest.approx(3, rel=0.05)


def with_everything(loss, order=slice(None), **options):
    """Fit rows with ties, weights, offsets, validation rows and a feature of many categories."""
    rng = np.random.default_rng(0)
    x = np.c_[X[:, 1:], (stats.rankdata(X[:, 0]) // 10 * 37) % 81]
    labels = np.c_[np.ceil(LABELS[:, 0] * 20), LABELS[:, 1]]
    weights, offsets, held_out = rng.exponential(1, len(x)), X[:, 3] / 9, rng.random(len(x)) < 0.2
    rows = {"offsets": offsets[order], "held_out": held_out[order], "categorical": [4]}
    settings = {"max_iter": 6, "step_size": 0.4, "target_encoding_threshold": 20}
    return fit(x[order], labels[order], loss, weights[order], **rows | settings | options)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "settings",
    [
        {"subsampling_rate": 0.7},
        {"boosting_type": "goss"},
        {"tree_learner": "column"},
        {"gradient_precision": "low"},
    ],
)
def test_any_workers_give_the_same_trees(loss, settings):
    alone = with_everything(loss, **settings)
    assert alone.learner.ensemble().derived
    assert alone.learner.metric_history.values["concordance"][-1] > 0.7
    by_time = LABELS[:, 0].argsort()
    for transport in workers(3, 2), workers(2, can_link=False):
        assert with_everything(loss, by_time, parts=5, transport=transport, **settings).same_as(
            alone
        )


@pytest.mark.parametrize("learner", ["data", "column"])
def test_rebuilt_shards_find_the_rows_that_goss_kept_under_cox(learner):
    run = partial(with_everything, "cox", boosting_type="goss", tree_learner=learner)
    assert run(transport=Forgetful).same_as(run())


@pytest.mark.parametrize("loss", LOSSES)
def test_a_fit_goes_on_from_a_checkpoint(loss, tmp_path):
    run = partial(with_everything, loss, scale=0.6)
    interrupt(run, tmp_path)
    resumed, whole = run(checkpoints=in_folder(tmp_path)), run()
    assert resumed.same_as(whole)
    assert resumed.traffic.rounds < whole.traffic.rounds


@pytest.mark.parametrize("loss", LOSSES)
def test_a_warm_start_goes_on_as_one_fit_would(loss):
    run = partial(fit, X, LABELS, loss, scale=0.6)
    continued = run(max_iter=3, prior=run(max_iter=4).learner.ensemble())
    np.testing.assert_allclose(continued.scores(NEW), run(max_iter=7).scores(NEW), atol=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_weight_counts_as_copies(loss):
    """The penalty is set above the damping, which would follow the typical weight."""
    counts = np.arange(len(X)) % 3 + 1
    settings = {"max_iter": 3, "max_leaves": 4, "scale": 0.6, "reg_lambda": 20}
    settings["min_instances_per_node"] = 1
    x = X.round(1)  # Every value gets a bin, whatever its count.
    copies = fit(x.repeat(counts, axis=0), LABELS.repeat(counts, axis=0), loss, **settings)
    weighted = fit(x, LABELS, loss, counts * 1.0, **settings)
    np.testing.assert_allclose(weighted.scores(x), copies.scores(x), atol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_an_offset_that_is_the_truth_leaves_little_to_learn(loss):
    offsets = MEDIANS * (1 if loss == "aft" else -2)
    spreads = [
        fit(X, LABELS, loss, max_iter=10, max_leaves=4, offsets=given).scores(X).std()
        for given in (offsets, None)
    ]
    assert spreads[0] < spreads[1] / 4


@pytest.mark.parametrize(
    "settings",
    [{"boosting_type": "rf", "subsampling_rate": 0.6}, {"boosting_type": "dart", "drop_rate": 0.1}],
)
def test_forests_and_dropout_learn_the_median(settings):
    scores = fit(X, LABELS, "aft", max_iter=20, **settings).scores(NEW)[0]
    assert np.corrcoef(scores, NEW_MEDIANS)[0, 1] > 0.85


@pytest.mark.parametrize("loss", LOSSES)
def test_automatic_mode_finds_nothing_in_noise(loss):
    assert fit(NEW[:800], LABELS, loss, automatic=True).learner.kept_iterations == 0


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "labels",
    [
        np.c_[np.exp(5 * X[:, 0]), np.ones(len(X))],  # The feature tells the time exactly.
        np.c_[np.ones(len(X)), X[:, 0] > 0],
        np.ones((len(X), 2)),
        np.c_[LABELS[:, 0], np.arange(len(X)) == LABELS[:, 0].argmin()],
        np.c_[10 ** (90 * X[:, 0]), LABELS[:, 1]],
        np.array([[2.0, 1.0]]),
    ],
    ids=["exact", "one time", "one label", "one event", "vast range", "one row"],
)
def test_extreme_rows_give_a_finite_model(loss, labels):
    model = fit(
        X[: len(labels)],
        labels,
        loss,
        max_iter=25,
        step_size=1,
        min_instances_per_node=1,
        max_leaves=8,
    )
    assert np.isfinite(np.exp(model.scores(X))).all()
    history = model.learner.objective_history
    assert history[-1] <= history[0]


def test_cox_refuses_too_many_event_times(monkeypatch):
    monkeypatch.setattr(survival, "MOST_EVENT_TIMES", 100)
    with pytest.raises(InputError, match=r"over 100 distinct times of events.*Round the times"):
        fit(X, LABELS, "cox", parts=3)
    assert fit(X, LABELS.round(1), "cox", parts=3, max_iter=1).learner.kept_iterations == 1


def test_risks_that_overflow_are_named():
    with pytest.raises(InputError, match=r"overflowed.*offset"):
        fit(X, LABELS, "cox", offsets=1000 * X[:, 0])


def test_rare_events_get_a_large_fold_and_not_many_small_ones(monkeypatch):
    monkeypatch.setattr(holdout, "_PLENTY_ROWS", 20)
    folds, calibrations = [], holdout.Holdout.calibrations

    def recorded(*arguments):
        for fold in calibrations(*arguments):
            folds.append(fold.scores.size)
            yield fold

    monkeypatch.setattr(holdout.Holdout, "calibrations", recorded)
    fit(*lifetimes(800, follow_up=0.03)[:2], "aft", max_iter=1)
    assert len(folds) <= 20
    assert min(folds) > 150
