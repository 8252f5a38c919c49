"""A commit that takes many turns, in a real process."""

import pytest
from pika import spec

from support.load import PERSISTENT, message_frames
from support.waiting import wait_until

MANY = 60_000


@pytest.mark.parametrize("kill", [False, True], ids=["stop", "kill"])
def test_a_server_that_ends_amid_a_commit_keeps_all_of_it_or_none(start_broker, connect, kill):
    broker = start_broker()
    client, other = connect(broker), connect(broker)
    client.declare("q")
    client.call(spec.Tx.Select(), spec.Tx.SelectOk)
    client.repeat([message_frames("q", b"x", PERSISTENT)], MANY)
    client.round_trip()
    client.send(spec.Tx.Commit())
    wait_until(lambda: other.count("q") > 0)
    broker.restart(kill=kill)
    assert connect(broker).count("q") in ({0, MANY} if kill else {MANY})
