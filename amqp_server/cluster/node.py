"""One node of a cluster: how it joins and leaves, and is drained, promoted or forgotten."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgpack
import trio

from amqp_server.broker.broker import Broker
from amqp_server.broker.restore import INITIALISED, initialise
from amqp_server.cluster import placement as placing
from amqp_server.cluster.admission import admit, patiently, refuse_clashes
from amqp_server.cluster.cluster import Cluster
from amqp_server.cluster.copies import Copy
from amqp_server.cluster.etcd import EtcdError
from amqp_server.cluster.joining import Dowry
from amqp_server.cluster.options import ClusterOptions
from amqp_server.cluster.queue import ClusterQueue
from amqp_server.cluster.view import RETRY_S
from amqp_server.server.clock import Clock
from amqp_server.server.halt import halting_on_bugs
from amqp_server.server.listeners import Port
from amqp_server.server.node import CLUSTER_KEY, Node
from amqp_server.server.settings import Settings, StartupError
from amqp_server.server.turning import turn_until
from amqp_server.wire.errors import (
    AmqpError,
    ChannelError,
    ExpectedError,
    ReplyCode,
    not_found,
    precondition_failed,
)
from persistence.disk import Disk
from persistence.store import Store

Result = TypeVar("Result")

_POLL_S = 0.02
_LINKS_S = 1.5  # how long a starting node waits for links before it takes clients
_PARTING_S = 3
_PROMOTION_S = 10


async def _until(condition: Callable[[], bool], timeout_s: float) -> None:
    with trio.move_on_after(timeout_s):
        while not condition():  # noqa: ASYNC110 - no one event says that it holds
            await trio.sleep(_POLL_S)


class ClusterNode(Node):
    def __init__(
        self,
        settings: Settings,
        disk: Disk,
        ports: list[Port],
        clock: Clock,
        options: ClusterOptions,
    ) -> None:
        refuse_clashes(disk, options)
        super().__init__(settings, disk, ports, clock)
        self._identity: dict[str, Any] = self.broker.store.definition(CLUSTER_KEY) or {}
        self.cluster = Cluster(self, options, self._identity.get("disk") or secrets.token_hex(8))
        self._ready = trio.Event()
        self._tasks = trio.CancelScope(shield=True)

    def _restore(self, store: Store, now_ms: int, first_user: tuple[str, str] | None) -> Broker:
        self._first_user = first_user
        return Broker(store, now_ms)

    def _open(self) -> None:
        """Clients wait in the listeners' backlogs until this node has joined."""

    async def ready(self) -> None:
        await self._ready.wait()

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
                await self._join(nursery)
                nursery.start_soon(self.cluster.janitor.run)
                self.now(self.listen)
                self._ready.set()

    # Joining

    async def _join(self, nursery: trio.Nursery) -> None:
        cluster = self.cluster
        dowry = Dowry(self.broker.store, cluster.disk)
        await patiently(lambda: admit(cluster, self._identity))
        cluster.members.recall(cluster.stamps.is_behind())
        await self._remember(False, dowry)
        self._restore_copies()
        cluster.start(nursery)
        await patiently(cluster.members.register)
        cluster.take_part(nursery)
        await patiently(cluster.stamps.renew)
        if not dowry.is_empty() or msgpack.packb(INITIALISED) not in cluster.log.values:
            await self._settle(dowry)
        await self._remember(True, dowry)
        others = cluster.members.live.keys() - {cluster.disk}
        await _until(lambda: others <= cluster.peers.linked.keys(), _LINKS_S)
        self.now(self._open_queues)
        with suppress(AmqpError):
            await self.change(cluster.janitor.sweep)  # what our last incarnation left

    async def _settle(self, dowry: Dowry) -> None:
        """A clash can have come about since the start, if another node was joining too."""
        cluster = self.cluster
        try:
            await patiently(lambda: self.change(lambda: self._bring(dowry)))
        except StartupError:
            if not self._identity.get("has_joined"):
                leaving = cluster.etcd.delete(f"members/{cluster.disk}")
                await patiently(lambda: cluster.etcd.transact([], leaving))
                await self.act(dowry.take_back)
            raise

    async def _remember(self, has_joined: bool, dowry: Dowry) -> None:
        identity = {"cluster": self.cluster.id, "disk": self.cluster.disk, "has_joined": has_joined}
        if not self._identity.get("has_joined"):
            self.broker.store.define(CLUSTER_KEY, identity)
        if not (self._identity.get("has_joined") and dowry.is_empty()):
            await self.act(dowry.forget if has_joined else dowry.keep_backlogs)

    def _restore_copies(self) -> None:
        store, copies = self.broker.store, self.cluster.steward.copies
        for key, saved in store.definitions():
            if key[0] == "copy":
                copies[key[1]] = Copy(store, key[1], True)
                copies[key[1]].restore(saved)

    def _bring(self, dowry: Dowry) -> None:
        values = self.cluster.log.values
        if not dowry.is_empty():
            self.cluster.catalog.add_raw(dowry.additions(values))
        elif msgpack.packb(INITIALISED) not in values:
            initialise(self.broker, self._first_user)

    def _open_queues(self) -> None:
        """Drop what was deleted while this node was away, and take up its roles."""
        steward, store = self.cluster.steward, self.broker.store
        for queue_id in steward.copies.keys() - steward.logged_ids():
            steward.drop_copy(queue_id)
        for key, backlog in store.definitions():
            vhost = self.broker.vhosts.get(key[1]) if key[0] == "delayed" else None
            if key[0] == "delayed" and (vhost is None or key[2] not in vhost.exchanges):
                store.undefine(key)
                store.drop_backlog(store.backlogs[backlog])
        steward.is_open = True
        steward.review_all()

    def queues_to_promote(self) -> list[ClusterQueue]:
        """Those with a copy here, and none anywhere that is known to be complete."""
        cluster = self.cluster
        return [
            queue
            for queue in cluster.steward.queues.values()
            if (queue.id in cluster.steward.copies or cluster.disk in queue.placement.in_sync)
            and queue.durable
            and placing.needs_promotion(queue.rule(), queue.placement, cluster.members.known)
        ]

    async def promote(self) -> list[ClusterQueue]:
        """Lead those queues with what this node has of them."""
        cluster, queues = self.cluster, self.queues_to_promote()
        with trio.move_on_after(_PROMOTION_S):
            while waiting := self.queues_to_promote():
                for queue in waiting:
                    promotion = placing.promotion(queue.placement, cluster.members.me)
                    cluster.proposals.propose(queue.id, promotion)
                await trio.sleep(RETRY_S)
            return [queue for queue in queues if queue.placement.leader == cluster.disk]
        cause = cluster.members.trouble or "etcd did not answer in time"
        raise ChannelError(ReplyCode.RESOURCE_ERROR, f"some queues may not be promoted: {cause}")

    # Leaving

    def leaders_here(self) -> list[ClusterQueue]:
        return [
            queue for queue in self.cluster.steward.queues.values() if queue.leading is not None
        ]

    def queues_that_need_it(self) -> list[ClusterQueue]:
        """Those that should have mirrors, and that would stop if this node did."""
        disk, members = self.cluster.disk, self.cluster.members

        def others(placement: placing.Placement) -> set[str]:
            sound = placement.in_sync.keys() - placing.doubted(placement, members.known)
            return sound.intersection(members.live) - {disk}

        return [
            queue
            for queue in self.cluster.steward.queues.values()
            if disk in queue.placement.in_sync
            and (rule := queue.rule()).copies > 1
            and len(others(queue.placement)) < rule.min_copies
        ]

    async def set_draining(self, is_draining: bool) -> None:
        try:
            await self.cluster.members.set_draining(is_draining)
        except EtcdError as error:
            raise ChannelError(ReplyCode.RESOURCE_ERROR, str(error)) from None

    async def drain(self, timeout_s: float) -> list[ClusterQueue]:
        """Hand over each queue that has a mirror to take it, and return those that stay."""
        await self.set_draining(True)
        await _until(
            lambda: not any(map(self.cluster.steward.heirs, self.leaders_here())), timeout_s
        )
        return self.leaders_here()

    def disks_to_forget(self, name: str) -> set[str]:
        """Raises `ChannelError` unless a node of that name is away."""
        cluster, members = self.cluster, self.cluster.members
        named = {d for d, each in members.known.items() if name in (each.name, members.name_of(d))}
        if not named:
            raise not_found(f"no node '{name}'")
        gone = named - members.live.keys() - cluster.peers.linked.keys() - {cluster.disk}
        if not gone:
            raise precondition_failed(f"node '{name}' is running")
        return gone

    def queues_only_on(self, disks: set[str]) -> list[ClusterQueue]:
        staying = self.cluster.members.known.keys() - disks
        queues = self.cluster.steward.queues.values()
        return [queue for queue in queues if not staying & queue.placement.in_sync.keys()]

    async def forget(self, name: str) -> list[ClusterQueue]:
        """Remove a node for good, and return the queues that went with it."""
        cluster, gone = self.cluster, self.disks_to_forget(name)
        lost = self.queues_only_on(gone)

        def delete_its_queues() -> None:
            for queue in self.queues_only_on(gone):
                queue.vhost.delete_queue(queue)

        etcd = cluster.etcd
        away = [etcd.is_at(f"live/{disk}", 0) for disk in gone]
        try:
            is_away, revision = await etcd.transact(
                away, *[etcd.delete(f"{each}/{d}") for d in gone for each in ("members", "stamps")]
            )
        except EtcdError as error:
            raise ChannelError(ReplyCode.RESOURCE_ERROR, str(error)) from None
        if not is_away:
            raise precondition_failed(f"node '{name}' is running")
        await cluster.view.reach(revision)
        await self.wait_for(self.now(lambda: cluster.catalog.tidy(delete_its_queues)))
        return lost

    async def _stop(self) -> None:
        if self._ready.is_set() and self.cluster.members.has_lease():
            await self._turn_while(self._hand_over)
        await super()._stop()

    async def _hand_over(self) -> None:
        with suppress(AmqpError):
            await self.drain(_PARTING_S)

    async def _leave(self) -> None:
        if self.cluster.members.has_lease():
            await self._turn_while(lambda: _until(self.cluster.catalog.is_idle, _PARTING_S))
        self._tasks.cancel()
        self.cluster.stop()
        if self._ready.is_set() and self.cluster.members.has_lease():
            with trio.move_on_after(1), suppress(EtcdError):
                await self.cluster.stamps.renew()
        await self.cluster.members.resign()
        await self.cluster.etcd.close()

    async def _turn_while(self, task: Callable[[], Awaitable[None]]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turn_until, self.loop, lambda: False)
            with trio.move_on_after(_PARTING_S):
                await task()
            nursery.cancel_scope.cancel()
