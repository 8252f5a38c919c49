"""A running server: a broker on a data directory, with its listeners, threads and turn."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.auth.users import User
from amqp_server.broker.broker import Broker
from amqp_server.broker.restore import restore_broker
from amqp_server.frontends.base import ClientConnection, cancel_consumers
from amqp_server.frontends.protocols import PROTOCOLS
from amqp_server.persistence.disk import Disk
from amqp_server.persistence.errors import StorageError
from amqp_server.persistence.pager import BUDGET_BYTES
from amqp_server.persistence.recovery import open_store
from amqp_server.persistence.store import Store
from amqp_server.runtime import loop as loop_module
from amqp_server.runtime.clock import Clock, StepWatch
from amqp_server.runtime.future import Future
from amqp_server.runtime.halt import halt, halting_on_bugs
from amqp_server.runtime.loop import Loop
from amqp_server.runtime.trio_driver import turn_until
from amqp_server.runtime.worker import Worker
from amqp_server.server.listeners import ClientLinks, Listener, Port
from amqp_server.server.resources.allocator import tune_allocator
from amqp_server.server.resources.watch import Resources
from amqp_server.server.settings import Settings
from amqp_server.server.storage.storage import Storage
from amqp_server.wire.errors import ExpectedError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CLUSTER_KEY: list[object] = ["cluster"]  # in the store of a node that has joined one
IS_COMPILED = not loop_module.__file__.endswith(".py")
_GOODBYE_S = 1.0  # how long a stopping server waits for clients to answer its close
_RECOVERY_BUDGET_BYTES = 4 * 1024 * 1024  # small, because part of the journal is in memory too


class Node:
    """Other Trio tasks may read the broker at any time, and change it through `change`."""

    def __init__(self, settings: Settings, disk: Disk, ports: list[Port], clock: Clock) -> None:
        """Recover the data. Raises `StorageError` or `OSError` if that can't be done."""
        tune_allocator()
        self.settings = settings
        self.ports = ports
        store = open_store(disk, _RECOVERY_BUDGET_BYTES)
        store.pager.budget_bytes = BUDGET_BYTES
        clock.resume(store)
        self.broker = self._restore(store, clock.now_ms(), settings.first_user())
        self.broker.max_message_bytes = settings.max_message_size
        self.broker.scheduler.on_bug = halt
        self.loop = Loop(self.broker.scheduler, clock)
        self.storage = Storage(store, self.loop)
        self.loop.before_sending = self.storage.step
        self._steps = StepWatch(clock, store, self.broker.scheduler)
        self._passwords = Worker("passwords", self.loop.mailbox)
        self.logins = Logins(self.broker.users, self._passwords.submit)
        self.links = ClientLinks(self.loop, self.broker, self.logins, settings.heartbeat)
        self.resources = Resources(self.broker, self.loop, self.storage, settings, self.connections)
        self._listeners: list[Listener] = []
        self._open()

    def _restore(self, store: Store, now_ms: int, first_user: tuple[str, str] | None) -> Broker:
        if store.definition(CLUSTER_KEY) is not None:
            raise StorageError("it belongs to a node of a cluster; give --etcd and --node-name")
        return restore_broker(store, now_ms, first_user)

    def _open(self) -> None:
        self.listen()

    def listen(self) -> None:
        self._listeners = [Listener(self.links, p) for p in self.ports if p.scheme in PROTOCOLS]

    async def ready(self) -> None:
        """Return once `run` serves clients."""

    async def awaits_operator(self) -> None:
        """Return if it can't get ready by itself, and knows its users. A single node never does."""
        await trio.sleep_forever()

    def connections(self) -> list[ClientConnection]:
        """Those that have opened a virtual host, and not closed yet."""
        return [link.connection for link in self.links.all if link.connection.session is not None]

    async def change(self, action: Callable[[], Result]) -> Result:
        """Call `action`, which may change definitions, and return its result once all is safe.

        On one node, what it does shares a batch of the journal, so a crash keeps all or none.
        Cancelling this ends the wait and undoes nothing.
        """
        return await self.act(action)

    async def act(self, action: Callable[[], Result]) -> Result:
        """The same for an action on this node's messages, for which a cluster needs no etcd."""
        result = self.now(action)
        await self.wait_for(self.broker.catalog.all_synced())
        return result

    def now(self, action: Callable[[], Result]) -> Result:
        """Call `action` as if within a turn. Any error but an `ExpectedError` ends the process."""
        scheduler = self.broker.scheduler
        scheduler.now_ms = self.loop.clock.now_ms()
        scheduler.chores.renew()
        try:
            with halting_on_bugs(ExpectedError):
                return action()
        finally:
            scheduler.settle()
            self.loop.mailbox.ring()

    async def wait_for(self, future: Future) -> Any:
        ready = trio.Event()
        future.when_ready(ready.set)
        self.loop.mailbox.ring()
        await ready.wait()
        return future.result()

    async def authenticate(self, name: str, password: bytes, host: str) -> User | None:
        """The user, if that is their password and they may log in from that address."""
        found: list[User | None] = []
        checked = trio.Event()

        def done(user: User | None) -> None:
            found.append(user)
            checked.set()

        self.logins.check(name, password, host, done)
        await checked.wait()
        return found[0]

    async def run(self) -> None:
        """Serve until cancelled, then close the connections and save the exact state.

        So a task that crashes must halt the process before it can cancel this one.
        """
        try:
            await turn_until(self.loop, lambda: False)
        except trio.Cancelled:
            with trio.CancelScope(shield=True), halting_on_bugs():
                await self._stop()
            raise

    async def _stop(self) -> None:
        self.broker.is_stopping = True
        for listener in self._listeners:
            listener.close()
        cancel_consumers(self.connections())
        for link in self.links.all:
            link.connection.force_close("broker forced connection closure with reason 'shutdown'")
        with trio.move_on_after(_GOODBYE_S):
            await turn_until(self.loop, lambda: not self.links.all)
        self.links.close()
        await self._leave()
        self.resources.stop()
        self._steps.check()
        await turn_until(self.loop, self.storage.is_settled)
        self.resources.close()
        self._passwords.stop()
        self.storage.close()
        self.loop.close()

    async def _leave(self) -> None:
        """The clients are gone."""
