"""One user's stay in one virtual host: an AMQP connection, or a request to the HTTP API."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from amqp_server.broker.auth.access import Access
from amqp_server.broker.auth.caller import Caller
from amqp_server.broker.auth.users import User, is_at_limit
from amqp_server.broker.counters import Counters
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.publisher import Publisher
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import ChannelError, ReplyCode, not_allowed
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.broker import Broker
    from amqp_server.broker.vhost import VirtualHost


class Session(Caller):
    def __init__(self, vhost: VirtualHost, user: User, client: str, sender: str = "") -> None:
        super().__init__(user.name, client)
        self.broker: Broker = vhost.broker
        self.vhost = vhost
        self.user = user
        self.sender = sender or client  # says who published a message
        self.access = Access(user, vhost.name)
        self.client_ids: set[str] = set()

    def connect(self, on_evict: Callable[[str], None]) -> None:
        """Count as a connection until `disconnect`. Raises `FatalError` if it may not."""
        vhost, user = self.vhost, self.user
        refused = f"access to vhost '{vhost.name}' refused for user '{user.name}'"
        if vhost.name not in user.permissions:
            raise not_allowed(refused)
        for whose, limits, sessions in (
            ("", vhost.limits, vhost.sessions),
            ("user ", user.limits, user.sessions),
        ):
            if is_at_limit(limits, "max-connections", len(sessions)):
                limit = limits["max-connections"]
                raise not_allowed(f"{refused}: {whose}connection limit ({limit}) is reached")
        vhost.sessions[self] = user.sessions[self] = None
        self.on_evict = on_evict

    def disconnect(self) -> Future:
        """The future is ready once what it held is free."""
        del self.vhost.sessions[self]
        del self.user.sessions[self]
        self.on_evict = None
        if not (self.client_ids or self.exclusive_queues):
            return resolved()
        flushed = self.broker.scheduler.chores.run(self._flushing_dead_letters())
        return flushed.then(lambda _: self.broker.catalog.tidy(self._let_go))

    def _flushing_dead_letters(self) -> Steps:
        flushes: list[Future] = []
        for name in list(self.exclusive_queues):
            backend = self.vhost.queues[name].local if name in self.exclusive_queues else None
            if backend is not None:
                flush = backend.flush_dead_letters()
                if not flush.is_ready:
                    flushes.append(flush)
            yield None
        yield all_of(flushes)

    def _let_go(self) -> None:
        for client_id in list(self.client_ids):
            self.release_client_id(client_id)
        if self.exclusive_queues:
            self.broker.catalog.claim()
            self.broker.catalog.spread(self._deleting_queues(), False)

    def _deleting_queues(self) -> Steps:
        for name in list(self.exclusive_queues):
            if name in self.exclusive_queues:
                yield from self.vhost.deleting_queue(self.vhost.queues[name])
            yield None

    def hold_client_id(self, client_id: str) -> None:
        self.vhost.client_ids[client_id] = self
        self.client_ids.add(client_id)
        holder = [self.client, self.user.name]
        self.broker.catalog.define(["client", self.vhost.name, client_id], holder, False)

    def release_client_id(self, client_id: str) -> None:
        self.broker.catalog.claim()
        del self.vhost.client_ids[client_id]
        self.client_ids.remove(client_id)
        self.broker.catalog.undefine(["client", self.vhost.name, client_id], False)

    def open_publisher(self, counters: Counters) -> Publisher:
        return self.broker.publisher_class(self.vhost.routing, self.access, self.sender, counters)

    def admit(self, kind: str, name: str, arguments: Table) -> None:
        """Raises `ChannelError` if the quota has no room for this session to make another."""
        self.broker.quota.admit(self, self.user, kind, name, arguments)

    def queue(self, name: str, right: str) -> Queue:
        """A queue that this session may use in that way. Raises `ChannelError`."""
        self.access.require(right, "queue", name)
        queue = self.vhost.queue(name)
        self.check_lock(queue)
        return queue

    def check_lock(self, queue: Queue) -> None:
        if queue.owner is not None and queue.owner is not self:
            raise locked(queue)


def locked(queue: Queue) -> ChannelError:
    return ChannelError(
        ReplyCode.RESOURCE_LOCKED,
        f"cannot obtain exclusive access to locked {queue.describe()}. It was declared on "
        "another connection, or with another value of 'exclusive'.",
    )
