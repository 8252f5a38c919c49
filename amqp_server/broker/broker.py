"""The broker as a whole: what its virtual hosts share."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from amqp_server.broker.auth.users import Users
from amqp_server.broker.catalog import Catalog
from amqp_server.broker.quota import Quota
from amqp_server.broker.stalls import Stalls
from amqp_server.broker.vhost import VirtualHost
from amqp_server.persistence.store import Store
from amqp_server.runtime.scheduler import Scheduler

MAX_MESSAGE_BYTES: Final = 128 * 1024 * 1024
MAX_UNACKED: Final = 500_000  # on one channel, whatever its prefetch


class Alarms:
    """Reasons to take no more publishes for now."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}  # "memory" or "disk", and what to tell clients
        self.is_raised = False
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


class Broker:
    def __init__(self, store: Store, now_ms: int) -> None:
        self.store = store
        self.scheduler = Scheduler(store.journal, now_ms)
        self.catalog = Catalog(store, self.scheduler)
        self.stalls = Stalls(store, self.scheduler)
        self.started_ms = now_ms
        self.max_message_bytes = MAX_MESSAGE_BYTES
        self.max_unacked = MAX_UNACKED
        self.quota = Quota()
        self.is_stopping = False
        self.forced_nacks = 0  # publishes to refuse in confirm mode; only a test broker sets it
        self.version = 0  # goes up with each change that a cached route or permission could miss
        self.vhosts: dict[str, VirtualHost] = {}
        self.alarms = Alarms()
        self.users = Users(self)

    def add_vhost(self, name: str) -> VirtualHost:
        """The virtual host of that name, made if need be."""
        if name not in self.vhosts:
            self.vhosts[name] = VirtualHost(self, name)
            self.vhosts[name].save()
        return self.vhosts[name]

    def delete_vhost(self, vhost: VirtualHost) -> None:
        for session in list(vhost.sessions):
            session.evict(f"vhost '{vhost.name}' is deleted")
        del self.vhosts[vhost.name]
        self.users.forget_vhost(vhost.name)
        vhost.destroy()
