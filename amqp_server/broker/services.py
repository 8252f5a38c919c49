"""What every part of a broker may use, without knowing of virtual hosts or sessions."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable

from amqp_server.broker.catalog import Catalog
from amqp_server.broker.stalls import Stalls
from amqp_server.persistence.store import Store
from amqp_server.runtime.scheduler import Scheduler


class Alarms:
    """Reasons to take no more publishes for now."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # "memory" or "disk", and what to tell clients
        self.is_raised = False
        self.hung_disk: str | None = None  # this one holds up only those that need the disk
        self._waiters: dict[Callable[[], None], None] = {}

    def set(self, resource: str, reason: str | None) -> None:
        if reason is None:
            self.reasons.pop(resource, None)
        else:
            self.reasons[resource] = reason
        self.is_raised = bool(self.reasons)
        while self._waiters and not self.is_raised:
            self._waiters.popitem()[0]()

    def count_blocked(self) -> int:
        return len(self._waiters)

    def when_lifted(self, callback: Callable[[], None]) -> None:
        self._waiters[callback] = None

    def forget(self, callback: Callable[[], None]) -> None:
        self._waiters.pop(callback, None)


class Services:
    def __init__(self, store: Store, now_ms: int) -> None:
        self.store = store
        self.scheduler = Scheduler(store, now_ms)
        self.catalog = Catalog(store, self.scheduler)
        self.stalls = Stalls(store, self.scheduler)
        self.alarms = Alarms()
        self.is_stopping = False
        self.version = 0  # goes up with each change that a cached route or permission could miss
