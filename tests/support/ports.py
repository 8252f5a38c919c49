"""Ports that stay free for a server while it is starting, or down."""

import weakref

from amqp_server.testing.process import reserve_port


def reserved_ports(owner, count):
    """While `owner` exists, they are given to no one who asks for a free port."""
    reservations = [reserve_port() for _ in range(count)]
    for reservation in reservations:
        weakref.finalize(owner, reservation.close)
    return [reservation.getsockname()[1] for reservation in reservations]
