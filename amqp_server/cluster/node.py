"""One node of a cluster: how it joins and leaves."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgpack
import trio

from amqp_server.broker.broker import Broker
from amqp_server.broker.restore import INITIALISED, initialise
from amqp_server.cluster.admission import admit, check_before_writing, patiently
from amqp_server.cluster.cluster import Cluster
from amqp_server.cluster.definitions.standalone_import import StandaloneImport
from amqp_server.cluster.etcd.client import EtcdError
from amqp_server.cluster.maintenance import until
from amqp_server.cluster.membership.clock_offsets import continues_clock
from amqp_server.cluster.options import ClusterOptions
from amqp_server.persistence.disk import Disk
from amqp_server.persistence.store import Store
from amqp_server.runtime.clock import Clock
from amqp_server.runtime.halt import halting_on_bugs
from amqp_server.runtime.trio_driver import turn_until
from amqp_server.server.listeners import Port
from amqp_server.server.node import CLUSTER_KEY, Node
from amqp_server.server.settings import Settings, StartupError
from amqp_server.wire.errors import AmqpError, ExpectedError

Result = TypeVar("Result")

# The version of what a node stores of its cluster. It is kept with the cluster's id, so that the
# first release refuses such a directory too, and doesn't drop the copies that it can't account for.
_LAYOUT = 2
_LINKS_S = 1.5  # how long a starting node waits for links before it takes clients
_CLOCK_S = 3  # and how much longer for the time, if it needs that
_PARTING_S = 3


class ClusterNode(Node):
    def __init__(
        self,
        settings: Settings,
        disk: Disk,
        ports: list[Port],
        clock: Clock,
        options: ClusterOptions,
    ) -> None:
        check_before_writing(disk, options)
        self._clock = clock
        super().__init__(settings, disk, ports, clock)
        self._identity: dict[str, Any] = self.broker.store.definition(CLUSTER_KEY) or {}
        self.cluster = Cluster(self, options, self._identity.get("disk") or secrets.token_hex(8))
        self.cluster.id, _, layout = self._identity.get("cluster", "").partition("/")
        if int(layout or 1) > _LAYOUT:
            raise StartupError(
                "a later release has run on this data directory; upgrade amqp-server"
            )
        self._ready = trio.Event()
        self._tasks = trio.CancelScope(shield=True)

    def _restore(self, store: Store, now_ms: int, first_user: tuple[str, str] | None) -> Broker:
        self._first_user = first_user
        if continues_clock(store):
            self._clock.hold_back()
        return Broker(store, now_ms - self._clock.held_ms)

    def _open(self) -> None:
        """Clients wait in the listeners' backlogs until this node has joined."""

    async def ready(self) -> None:
        await self._ready.wait()

    def why_not_started(self) -> str | None:
        """Set while it serves the HTTP API only so that an operator can end a rebuild."""
        if self._ready.is_set() or not self.cluster.awaits_rebuild.is_set():
            return None
        return self.cluster.members.loss or "this node is starting"

    async def awaits_operator(self) -> None:
        await self.cluster.awaits_rebuild.wait()

    async def change(self, action: Callable[[], Result]) -> Result:
        failures: list[ExpectedError] = []

        def attempt() -> Result | None:
            try:
                return action()
            except ExpectedError as error:  # for the caller, and not for the lock's task
                failures.append(error)
                return None

        result: Result = await self.wait_for(self.cluster.catalog.change_under_lock(attempt))
        if failures:
            raise failures[0]
        return result

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._take_part)
            try:
                await super().run()
            finally:
                self._tasks.cancel()

    async def _take_part(self) -> None:
        """Outlasts the node's cancellation, since handing over needs etcd and the links."""
        with self._tasks, halting_on_bugs(StartupError):
            async with trio.open_nursery() as nursery:
                try:
                    await self._join(nursery)
                    nursery.start_soon(self.cluster.cleanup.run)
                    self.now(self.listen)
                    self._ready.set()
                    await trio.sleep_forever()
                finally:
                    self.cluster.on_tasks_ended()

    # Joining

    async def _join(self, nursery: trio.Nursery) -> None:
        cluster = self.cluster
        standalone_import = StandaloneImport(self.broker.store, cluster.disk)
        await patiently(lambda: admit(cluster, self._identity))
        is_behind = cluster.rollback_guard.is_behind(bool(self._identity.get("has_joined")))
        cluster.members.recall(is_behind)
        await self._remember(False, standalone_import)
        await self.act(lambda: cluster.roles.restore_copies(is_behind))
        cluster.start(nursery)
        self.now(cluster.clocks.save)
        await patiently(cluster.members.register)
        cluster.take_part(nursery)
        await patiently(cluster.rollback_guard.renew)
        if not standalone_import.is_empty() or msgpack.packb(INITIALISED) not in cluster.log.values:
            await self._settle(standalone_import)
        await self._remember(True, standalone_import)
        others = cluster.members.live.keys() - {cluster.disk}
        await until(lambda: others <= cluster.peers.linked.keys(), _LINKS_S)
        await until(lambda: not cluster.clocks.awaits_peers(), _CLOCK_S)
        self.now(cluster.clocks.set_clock)
        await until(
            lambda: cluster.peers.linked.keys() <= cluster.peers.clock_offsets.keys(), _LINKS_S
        )
        self.now(cluster.lost_and_found.search_directory)
        self.now(cluster.roles.open)
        with suppress(AmqpError):
            await self.change(cluster.cleanup.sweep)  # what our last incarnation left

    async def _settle(self, standalone_import: StandaloneImport) -> None:
        """A clash can have come about since the start, if another node was joining too."""
        cluster = self.cluster
        try:
            await patiently(lambda: self.change(lambda: self._bring(standalone_import)))
        except StartupError:
            if not self._identity.get("has_joined"):
                leaving = cluster.members.removal(cluster.disk)
                cluster.members.is_leaving = cluster.backup.is_closed = True
                await patiently(lambda: cluster.etcd.transact([], *leaving))
                await self.act(standalone_import.take_back)
            raise

    async def _remember(self, has_joined: bool, standalone_import: StandaloneImport) -> None:
        cluster = self.cluster
        identity = {
            "cluster": f"{cluster.id}/{_LAYOUT}",
            "prefix": cluster.options.etcd_prefix,
            "disk": cluster.disk,
            "has_joined": has_joined or bool(self._identity.get("has_joined")),
        }
        self.broker.store.define(CLUSTER_KEY, identity)
        if not (self._identity.get("has_joined") and standalone_import.is_empty()):
            step = standalone_import.forget if has_joined else standalone_import.keep_backlogs
            await self.act(step)

    def _bring(self, standalone_import: StandaloneImport) -> None:
        values = self.cluster.log.values
        if not standalone_import.is_empty():
            self.cluster.catalog.add_raw(standalone_import.additions(values))
        elif msgpack.packb(INITIALISED) not in values:
            initialise(self.broker, self._first_user)

    # Leaving

    async def _stop(self) -> None:
        if self._ready.is_set() and self.cluster.members.has_lease():
            await self._turn_while(self._hand_over)
        await super()._stop()

    async def _hand_over(self) -> None:
        with suppress(AmqpError):
            await self.cluster.maintenance.hand_over(_PARTING_S)

    async def _leave(self) -> None:
        if self.cluster.members.has_lease():
            await self._turn_while(lambda: until(self.cluster.catalog.is_idle, _PARTING_S))
        self._tasks.cancel()
        self.cluster.stop()
        if self._ready.is_set() and self.cluster.members.has_lease():
            with trio.move_on_after(1), suppress(EtcdError):
                await self.cluster.rollback_guard.renew()
        await self.cluster.members.resign()
        await self.cluster.etcd.aclose()

    async def _turn_while(self, task: Callable[[], Awaitable[None]]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn_until, self.loop, lambda: False)
            with trio.move_on_after(_PARTING_S):
                await task()
            nursery.cancel_scope.cancel()
