"""Brokers for the tests: one shared, which may be anyone's, and private ones to kill."""

import signal
from contextlib import closing

import pika
import pytest

from support.api import Api
from support.cluster import Cluster
from support.faulty_disk import FaultyDisk
from support.process import BrokerProcess


def pytest_configure():
    """A shell starts background jobs with SIGINT ignored, and our children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--broker-url", help="test this AMQP URL instead of starting a broker")
    parser.addoption(
        "--through-cluster",
        action="store_true",
        help="make the shared broker a node of three, whose queues all live on the other two",
    )
    parser.addoption("--http-url", help="the management API of --broker-url, with credentials")
    parser.addoption("--rabbitmq-url", help="the AMQP URL of a RabbitMQ to migrate from")
    parser.addoption("--rabbitmq-http-url", help="its management API, with credentials")


@pytest.fixture(scope="session")
def shared_broker(request, tmp_path_factory):
    if request.config.getoption("--through-cluster"):
        with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
            broker = cluster.start(3)[0]
            Api(broker.http_url).post("nodes", "n1", "drain")
            yield broker
        return
    broker = BrokerProcess(tmp_path_factory.mktemp("shared")).start()
    yield broker
    assert broker.stop() == 0
    assert "Traceback" not in broker.log, broker.log


@pytest.fixture(scope="session")
def broker_url(request):
    return request.config.getoption("--broker-url") or request.getfixturevalue("shared_broker").url


@pytest.fixture(scope="session")
def http_url(request):
    if not request.config.getoption("--broker-url"):
        return request.getfixturevalue("shared_broker").http_url
    return request.config.getoption("--http-url") or pytest.skip("needs --http-url")


@pytest.fixture(scope="session")
def broker_product(broker_url):
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        return connection._impl.server_properties["product"]


@pytest.fixture(autouse=True)
def _skip_differences_elsewhere(request):
    marker = request.node.get_closest_marker("difference")
    if marker and request.getfixturevalue("broker_product") != "amqp-server":
        pytest.skip(f"deliberate difference: {marker.args[0]}")


@pytest.fixture
def start_broker(tmp_path_factory):
    """Start a private broker with the given `serve` options. It is killed after the test."""
    started = []

    def start(*options, env=None):
        started.append(BrokerProcess(tmp_path_factory.mktemp("broker"), *options, env=env))
        return started[-1].start()

    yield start
    for broker in started:
        broker.kill()
        assert "Traceback" not in broker.log, broker.log


@pytest.fixture
def broker_on_faulty_disk(tmp_path):
    """A running broker. Its `disk` starts out healthy."""
    broker = BrokerProcess(tmp_path)
    broker.disk = FaultyDisk(broker)
    yield broker.start()
    broker.kill()
    assert "Traceback" not in broker.log, broker.log
