"""Packets that are dropped without an answer cost a fit little time, and not its fast path."""

import pytest

from tests.cluster.fits import fit_on
from tests.cluster.standalone import TIMEOUT, WORKERS
from tests.cluster.test_fits import EACH_LEARNER, between_workers, workers_in

pytestmark = pytest.mark.cluster


@EACH_LEARNER
def test_the_fast_path_needs_no_port_on_the_driver(cluster, learner):
    cluster.firewall("driver")
    assert fit_on(cluster.driver, learner).check() == ["resident"]
    assert workers_in(between_workers(cluster.take_links())) == set(WORKERS)


def test_a_fit_goes_on_with_both_workers_that_are_not_cut_off(cluster):
    def cut():
        cluster.cut("w2")
        cluster.take_links()

    outcome = fit_on(cluster.driver, midway=cut)
    assert outcome.check() == ["resident"]
    assert between_workers(cluster.take_links()) == {frozenset(["w1", "w3"])}
    # Spark notices the loss by itself only after spark.network.timeout, which is 120 s.
    assert outcome.seconds < TIMEOUT + 60
