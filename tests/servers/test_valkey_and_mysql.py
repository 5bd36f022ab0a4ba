"""The tests that all stores share, on the two servers that only conda-forge offers."""

from contextlib import closing

import pytest

from flask_idem.stores.urls import store_from_url
from flask_idem.testing.contract import StoreContract
from tests.support.fixtures import running
from tests.support.servers import MySQLServer, ValkeyServer
from tests.web import test_gunicorn_workers as workers


@pytest.fixture(scope="session")
def valkey_server():
    with running(ValkeyServer()) as server:
        yield server


@pytest.fixture(scope="session")
def mysql_server():
    with running(MySQLServer()) as server:
        yield server


@pytest.fixture(params=["valkey", "mysql"])
def url(request, new_store_url):
    return new_store_url(request.param)


class TestContract(StoreContract):
    @pytest.fixture
    def store(self, url, tmp_path, patient_stores):
        with closing(store_from_url(url, str(tmp_path))) as store:
            yield store


def test_200_keys_sent_8_times_at_once_run_200_times(url, tmp_path):
    workers.test_200_keys_sent_8_times_at_once_run_200_times(url, tmp_path)
