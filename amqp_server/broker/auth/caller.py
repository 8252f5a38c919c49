"""A connection or an HTTP request, as far as users, quotas and exclusive queues know of it."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable


class Caller:
    def __init__(self, user_name: str, client: str) -> None:
        self.user_name = user_name
        self.client = client  # names the other end to an operator
        self.exclusive_queues: dict[str, None] = {}  # by name
        self.declared_bytes = 0  # of the quota, since that grew tight
        self.on_evict: Callable[[str], None] | None = None  # while it is a connection

    def evict(self, reason: str) -> None:
        """Close the connection, which disconnects."""
        if self.on_evict is not None:
            self.on_evict(reason)
