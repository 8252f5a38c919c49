"""Bound the memory of queues, exchanges, bindings and consumers, which can't be paged out.

Each is charged an estimate of its size. The last quarter of the quota is kept for connections
that have made little, so one that floods is refused while the others still get what they ask.
All of one user's requests to the HTTP API count as one connection.
"""

from __future__ import annotations

from typing import Final
from weakref import WeakKeyDictionary

from amqp_server.broker.auth.caller import Caller
from amqp_server.broker.auth.users import User
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.tables import Table

MAX_QUOTA_BYTES: Final = 1024 * 1024 * 1024
MIN_QUOTA_BYTES: Final = 16 * 1024 * 1024
_BASE_BYTES: Final = {
    "queue": 4000,
    "exchange": 1500,
    "binding": 1000,
    "consumer": 600,
    "policy": 1000,
}
_WORD_BYTES: Final = 150  # a node of a topic exchange's trie
_ARGUMENT_FACTOR: Final = 16  # decoded, stored and as sent


def cost_bytes(kind: str, name: str, arguments: Table) -> int:
    """A binding's name is its routing key."""
    words = name.count(".") if kind == "binding" else 0
    sizes = 3 * len(name) + _WORD_BYTES * words + _ARGUMENT_FACTOR * len(arguments.encoded)
    return _BASE_BYTES[kind] + sizes


class Quota:
    def __init__(self) -> None:
        self.limit_bytes = MAX_QUOTA_BYTES
        self.used_bytes = 0
        self._declared_over_http: WeakKeyDictionary[User, int] = WeakKeyDictionary()

    def fit_into(self, size_bytes: int) -> None:
        self.limit_bytes = max(MIN_QUOTA_BYTES, min(size_bytes, MAX_QUOTA_BYTES))

    def count(self, kind: str, name: str, arguments: Table, change: int) -> None:
        """One has come (1) or gone (-1)."""
        self.used_bytes += change * cost_bytes(kind, name, arguments)

    def admit(self, caller: Caller, user: User, kind: str, name: str, arguments: Table) -> None:
        """Raises `ChannelError` if this caller may not make another."""
        size_bytes = cost_bytes(kind, name, arguments)
        if caller.on_evict is not None:
            caller.declared_bytes = self._charge(caller.declared_bytes, kind, size_bytes)
        else:
            declared = self._declared_over_http
            declared[user] = self._charge(declared.get(user, 0), kind, size_bytes)

    def _charge(self, declared_bytes: int, kind: str, size_bytes: int) -> int:
        """Returns how much the client has then made since the quota grew tight."""
        is_modest = declared_bytes + size_bytes <= self.limit_bytes // 64
        limit_bytes = self.limit_bytes if is_modest else self.limit_bytes // 4 * 3
        if self.used_bytes + size_bytes > limit_bytes:
            raise precondition_failed(
                f"no room for another {kind}: queues, exchanges, bindings and consumers take "
                f"{self.used_bytes} of the {self.limit_bytes} bytes allowed; delete some"
            )
        is_tight = self.used_bytes > self.limit_bytes // 2
        return declared_bytes + size_bytes if is_tight else 0
