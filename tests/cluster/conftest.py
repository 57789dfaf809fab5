from contextlib import closing

import pytest

from tests.cluster import s3
from tests.cluster.hosts import Lan, obstacle
from tests.cluster.standalone import Cluster


@pytest.fixture(scope="session")
def new_lan(tmp_path_factory):
    """A function that gives an empty network, for a `with` block."""
    if reason := obstacle():
        pytest.skip(f"no hosts can be made here: {reason}")
    return lambda: closing(Lan(tmp_path_factory.mktemp("lan")))


@pytest.fixture(scope="session")
def shared_cluster(new_lan):
    with new_lan() as lan:
        cluster = Cluster(lan)
        cluster.start_driver(s3.spark_conf() if s3.is_installed() else {})
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The cluster that all tests share, with no fault and an executor on every worker."""
    shared_cluster.restore()
    shared_cluster.take_links()
    return shared_cluster
