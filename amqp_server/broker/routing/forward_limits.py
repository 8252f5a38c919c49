"""Bounds for the messages that the broker itself passes on, to queues that may be elsewhere."""

# Compiled with mypyc.

from typing import Final

from amqp_server.persistence.backlog import Backlog

RETRY_MS: Final = 1000
_MAX_UNDER_WAY: Final = 2000
_MAX_UNDER_WAY_BYTES: Final = 4 * 1024 * 1024


def has_room_under_way(backlog: Backlog) -> bool:
    """Whether more of its messages may be out on their way to other nodes."""
    return (
        backlog.out - backlog.damaged < _MAX_UNDER_WAY and backlog.out_bytes < _MAX_UNDER_WAY_BYTES
    )
