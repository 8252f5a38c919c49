"""Bounds for the messages that the broker itself passes on, to queues that may be elsewhere."""

# Compiled with mypyc.

from typing import Final

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message
from amqp_server.runtime.chores import Chores

RETRY_MS: Final = 1000
_MAX_UNDER_WAY: Final = 2000
_MAX_UNDER_WAY_BYTES: Final = 4 * 1024 * 1024


def count_copies(chores: Chores, message: Message, copies: int) -> None:
    """Count what it takes to store them. Most of that comes later in the turn, and grows with size.

    So the time that a turn has also bounds the memory that its messages under way take.
    """
    cost_us = max(1, copies) * (1 + (message.memory_bytes >> 10))
    chores.count(cost_us)
    chores.reserve(cost_us / 1e6)


def has_room_under_way(backlog: Backlog, resting: int = 0, resting_bytes: int = 0) -> bool:
    """Whether more of its messages may be out on their way. Those `resting` are out, but not so."""
    count, size_bytes = backlog.out - backlog.damaged - resting, backlog.out_bytes - resting_bytes
    return count < _MAX_UNDER_WAY and size_bytes < _MAX_UNDER_WAY_BYTES
