import hashlib
from fractions import Fraction

import numpy as np
import pytest

from spark_hist_boost.losses.classification import LogisticLoss, SoftmaxLoss
from spark_hist_boost.losses.regression import SquaredLoss

LOSSES = [(SquaredLoss(), 1, 1.0), (LogisticLoss(), 1, 1.0), (SoftmaxLoss(), 4, 4 / 3)]


@pytest.mark.parametrize(("loss", "outputs", "hessian_factor"), LOSSES)
def test_derivatives_match_finite_differences(loss, outputs, hessian_factor):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(0, 2, (outputs, 50)), rng.integers(0, max(outputs, 2), 50) * 1.0
    here = loss.derivatives(scores, labels)
    for output, nudge in enumerate(np.eye(outputs)[:, :, None] * 1e-5):
        up, down = (
            loss.derivatives(scores + nudge, labels),
            loss.derivatives(scores - nudge, labels),
        )
        slope = (up.losses - down.losses) / 2e-5
        curvature = (up.gradients - down.gradients)[output] / 2e-5
        np.testing.assert_allclose(here.gradients[output], slope, atol=1e-8)
        np.testing.assert_allclose(here.hessians[output], curvature * hessian_factor, atol=1e-8)


@pytest.mark.parametrize(("loss", "outputs", "_"), LOSSES)
def test_a_rows_derivatives_do_not_depend_on_its_place(loss, outputs, _):
    scores = np.random.default_rng(1).normal(0, 5, (outputs, 101))
    together = loss.derivatives(scores, np.ones(101))
    for row in range(101):
        alone = loss.derivatives(scores[:, row : row + 1].copy(), np.ones(1))
        assert [part[..., 0].tolist() for part in alone] == [p[..., row].tolist() for p in together]


def test_the_logistic_gradient_has_the_same_bits_on_every_machine():
    scores = np.arange(-2000, 2000)[None] / 64
    derivatives = LogisticLoss().derivatives(scores, np.arange(4000) % 2 * 1.0)
    digest = hashlib.sha256(b"".join(part.tobytes() for part in derivatives)).hexdigest()
    assert digest[:16] == "4d1eed7825dc4bab"


def test_extreme_margins_give_finite_derivatives():
    scores = np.array([[-1e9, -800.0, 800.0, 1e9]])
    gradients, hessians, losses = LogisticLoss().derivatives(scores, np.ones(4))
    assert gradients.tolist() == [[-1, -1, 0, 0]]
    assert hessians.tolist() == [[0, 0, 0, 0]]
    assert losses.tolist() == [1e9, 800, 0, 0]


def test_initial_scores_are_the_log_priors():
    weights = [Fraction(1), Fraction(3)]
    assert LogisticLoss().initial_scores(weights) == pytest.approx([np.log(3)])
    assert SoftmaxLoss().initial_scores(weights) == pytest.approx(np.log([0.25, 0.75]))
