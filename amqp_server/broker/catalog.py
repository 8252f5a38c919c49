"""Where a single node keeps definitions, and what "safe" means there. A cluster has its own.

On one node a change is made at once, and only its answer waits, for the journal.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable

from mypy_extensions import mypyc_attr

from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Callback, Scheduler


@mypyc_attr(allow_interpreted_subclasses=True)
class Catalog:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self.store = store
        self.scheduler = scheduler
        self.is_shared = False  # with other nodes
        self.is_following = False  # repeating another node's change, whose effects are all in it
        self.current_until_ms = NEVER
        self.undecided: Future | None = None  # a deletion made here; `FAILED` if it is undone

    def change(self, action: Callable[[], object]) -> Future:
        """The result of `action`, once the definitions that it changed or relied on are safe.

        It must call `claim` before it changes anything, and may be run again from its start if
        that raises. Its errors are raised here or are the future's.
        """
        result = action()
        return self.synced(self.store.definitions_position, result)

    def tidy(self, action: Callable[[], object]) -> Future:
        """A change that no client asked for. It is made sooner or later, also after an error."""
        return self.change(action).returning(None)

    def is_current(self) -> bool:
        """Whether no change can have been answered that this node hasn't seen."""
        return self.scheduler.now_ms < self.current_until_ms

    def claim(self) -> None:
        """A change is about to be made. In a cluster, it must wait for the lock."""

    def define(self, key: list[object], value: object, durable: bool = True) -> None:
        if durable:
            self.store.define(key, value)

    def undefine(self, key: list[object], durable: bool = True) -> None:
        if durable:
            self.store.undefine(key)

    def synced(self, position: int, value: object = None) -> Future:
        if position <= self.store.journal.synced:
            return resolved(value)
        future = Future()
        future.value = value
        self.scheduler.after_sync(position, Callback(lambda: future.resolve(value)))
        return future

    def may_share_syncs(self) -> bool:
        """Whether a change's future has its value already, and the next change may follow it."""
        return not self.is_shared and not self.store.journal.is_congested()

    def all_synced(self, value: object = None) -> Future:
        return self.synced(self.store.journal.position(), value)
