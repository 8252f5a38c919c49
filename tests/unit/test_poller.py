import select
import socket
from contextlib import closing

import pytest

from amqp_server.runtime.poller import READ, WRITE, PortablePoller, make_poller


@pytest.mark.parametrize("make", [make_poller, PortablePoller])
def test_each_poller_reports_what_is_watched_and_can_itself_be_waited_on(make):
    ours, theirs = socket.socketpair()
    with closing(make()) as poller, ours, theirs:
        descriptor = ours.fileno()
        poller.register(descriptor, READ)
        assert poller.poll(0.0) == []
        theirs.send(b"!")
        assert select.select([poller], [], [], 30)[0] == [poller]
        assert poller.poll(30.0) == [(descriptor, READ)]
        poller.modify(descriptor, WRITE)
        assert poller.poll(30.0) == [(descriptor, WRITE)]
        poller.unregister(descriptor)
        assert poller.poll(0.0) == []
