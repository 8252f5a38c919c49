"""Bounds for the messages that the broker itself passes on, to queues that may be elsewhere."""

# Compiled with mypyc.

from typing import Final

from amqp_server.persistence.backlog import Backlog

RETRY_MS: Final = 1000
_MAX_UNDER_WAY: Final = 2000
_MAX_UNDER_WAY_BYTES: Final = 4 * 1024 * 1024


def has_room_under_way(backlog: Backlog, resting: int = 0, resting_bytes: int = 0) -> bool:
    """Whether more of its messages may be out on their way. Those `resting` are out, but not so."""
    count, size_bytes = backlog.out - backlog.damaged - resting, backlog.out_bytes - resting_bytes
    return count < _MAX_UNDER_WAY and size_bytes < _MAX_UNDER_WAY_BYTES
