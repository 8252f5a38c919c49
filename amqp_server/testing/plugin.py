"""The `amqp_broker` fixture. pytest finds this module through the package's entry point."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from amqp_server import testing


@pytest.fixture(scope="session")
def _amqp_broker_of_session() -> Iterator[testing.Broker]:
    with testing.Broker() as broker:
        yield broker


@pytest.fixture
def amqp_broker(
    _amqp_broker_of_session: testing.Broker, request: pytest.FixtureRequest
) -> Iterator[testing.Broker]:
    """A real AMQP broker in a clean state, at `.url` and `.http_url`."""
    broker = _amqp_broker_of_session
    broker.reset()
    yield broker
    request.node.add_report_section("teardown", "amqp-server", broker.log)
