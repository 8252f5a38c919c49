"""When a node counts as current, with a real broker and a stand-in for the rest of its cluster."""

from types import SimpleNamespace

import pytest
from fuzz.bench import Bench

from amqp_server.broker.policies import Policy
from amqp_server.cluster.definitions.freshness import Freshness
from amqp_server.persistence.message import NEVER


@pytest.mark.parametrize("was_current", [False, True])
def test_a_node_that_catches_up_is_current_once_its_policies_are_in_force(was_current):
    bench = Bench()
    broker, catalog = bench.broker, bench.broker.catalog
    cluster = SimpleNamespace(
        broker=broker,
        catalog=catalog,
        disk="here",
        log=SimpleNamespace(number=1),
        members=SimpleNamespace(known={}, leased_until_ms=NEVER),
        peers=SimpleNamespace(linked={}),
    )
    catalog.current_until_ms = NEVER if was_current else 0
    broker.vhosts["/"].set_policy(Policy("missed", "", {"max-length": 1}, 0))
    Freshness(cluster).review()
    assert catalog.is_current() == was_current
    bench.settle()
    assert catalog.is_current()
