"""Fits on three hosts give one worker's model, whatever the network does."""

import pytest

from tests.cluster.fits import fit_on
from tests.cluster.standalone import WORKERS

pytestmark = pytest.mark.cluster
EACH_LEARNER = pytest.mark.parametrize("learner", ["trees", "logistic"])


def workers_in(links):
    return set().union(*links).intersection(WORKERS)


def between_workers(links):
    return {link for link in links if link <= set(WORKERS)}


def test_three_hosts_grow_trees_with_each_other(cluster):
    assert fit_on(cluster.driver).check() == ["resident"]
    assert workers_in(between_workers(cluster.take_links())) == set(WORKERS)


def test_three_hosts_fit_a_logistic_regression(cluster):
    assert fit_on(cluster.driver, "logistic").check() == ["resident"]
    assert workers_in(cluster.take_links()) == set(WORKERS)


def test_jobs_need_no_port_but_those_of_spark(cluster):
    cluster.firewall("driver", *WORKERS)
    assert fit_on(cluster.driver, execution="jobs").check() == ["jobs"]


@EACH_LEARNER
def test_the_driver_carries_the_traffic_of_firewalled_workers(cluster, learner):
    cluster.firewall(*WORKERS)
    assert fit_on(cluster.driver, learner).check() == ["resident"]
    assert cluster.take_links() == {frozenset(["driver", name]) for name in WORKERS}


def test_a_slow_network_loses_no_worker(cluster):
    with cluster.lan.delayed(0.02):
        assert fit_on(cluster.driver).check() == ["resident"]
    assert workers_in(between_workers(cluster.take_links())) == set(WORKERS)


@EACH_LEARNER
def test_a_fit_goes_on_without_a_killed_host(cluster, learner):
    def kill():
        cluster.kill("w2")
        cluster.take_links()

    assert fit_on(cluster.driver, learner, kill).check() == ["resident"]
    assert workers_in(cluster.take_links()) == {"w1", "w3"}
