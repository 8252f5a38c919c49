"""Where a single node keeps definitions, and what "safe" means there. A cluster has its own.

On one node a change is made at once, and only its answer waits, for the journal.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from mypy_extensions import mypyc_attr

from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import PENDING, Destination
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.runtime.scheduler import Callback, Scheduler
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.routing.exchange import Exchange
    from amqp_server.broker.session import Session
    from amqp_server.broker.vhost import VirtualHost


@mypyc_attr(allow_interpreted_subclasses=True)
class Catalog:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self.store = store
        self.scheduler = scheduler
        self.is_shared = False  # with other nodes
        self.is_following = False  # repeating another node's change, whose effects are all in it
        self.current_until_ms = NEVER
        self.reply_mark = ""  # starts this node's direct reply-to tokens
        self.pending: list[Future] = []  # added by each publish whose outcome is `PENDING`
        self.undecided: Future | None = None  # a deletion made here; `FAILED` if it is undone

    def change(self, action: Callable[[], object]) -> Future:
        """The result of `action`, once the definitions that it changed or relied on are safe.

        It must call `claim` before it changes anything, and may be run again from its start if
        that raises. Its errors are raised here or are the answer's.
        """
        result = action()
        return self.synced(self.store.definitions_position, result)

    def tidy(self, action: Callable[[], object]) -> Future:
        """A change that no client asked for. It is made sooner or later, whatever the answer."""
        return self.change(action).returning(None)

    def is_current(self) -> bool:
        """Whether no change can have been answered that this node hasn't seen."""
        return self.scheduler.now_ms < self.current_until_ms

    def unless_undone(self, outcome: int) -> int:
        """A publish may have missed a queue or binding whose deletion has yet to become final."""
        if self.undecided is None:
            return outcome
        self.pending.append(self.undecided)
        return outcome | PENDING

    def claim(self) -> None:
        pass

    def define(self, key: list[object], value: object, durable: bool = True) -> None:
        if durable:
            self.store.define(key, value)

    def undefine(self, key: list[object], durable: bool = True) -> None:
        if durable:
            self.store.undefine(key)

    def make_queue(
        self,
        session: Session,
        name: str,
        queue_type: str,
        durable: bool,
        auto_delete: bool,
        arguments: Table,
    ) -> Queue:
        backlog = self.store.open_backlog(durable)
        return Queue(session.vhost, name, queue_type, auto_delete, arguments, backlog)

    def delay_queue(self, exchange: Exchange) -> Queue | None:
        """The queue that keeps a delayed exchange's messages, if it doesn't keep them itself."""
        return None

    def requester_elsewhere(self, vhost: VirtualHost, key: bytes) -> Destination | None:
        """Where a direct reply goes if its requester is on another node."""
        return None

    def synced(self, position: int, value: object = None) -> Future:
        if position <= self.store.journal.synced:
            return resolved(value)
        future = Future()
        future.value = value
        self.scheduler.after_sync(position, Callback(lambda: future.resolve(value)))
        return future

    def may_share_syncs(self) -> bool:
        """Whether a change's answer has its value already, and the next change may follow it."""
        return not self.is_shared and not self.store.journal.is_congested()

    def all_synced(self, value: object = None) -> Future:
        return self.synced(self.store.journal.position(), value)

    def take_pending(self) -> Future:
        """The outcome of the publishes so far that were `PENDING`. Whoever publishes takes it."""
        pending, self.pending = self.pending, []
        return pending[0] if len(pending) == 1 else all_of(pending)

    def safe(self, outcome: int) -> Future:
        """The final outcome of what was just published, once it is as safe as it will be."""
        parts = [self.all_synced(outcome & ~PENDING)]
        return all_of([*parts, self.take_pending()]) if outcome & PENDING else parts[0]
