"""These run on a mock cluster: .ci/cluster/with-cluster --slurm 3 pytest --basetemp DIR."""

import os

import pytest

from support.cluster import HOSTS, reset_hosts

_OF_THE_CLUSTER = {name: os.environ.get(name, "") for name in ("SLURM_CONF", "SOLVEMETER_SYSFS")}


@pytest.fixture(autouse=True)
def _cluster(_own_folder_and_no_real_meters, monkeypatch):
    if os.environ.get("SOLVEMETER_TEST_HOSTS") != str(len(HOSTS)):
        pytest.skip("it needs the mock cluster of .ci/cluster")
    for name, value in _OF_THE_CLUSTER.items():
        monkeypatch.setenv(name, value)
    yield
    reset_hosts()
