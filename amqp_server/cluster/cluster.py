"""This node's part in a cluster, put together: the pieces, their tasks, and the tick."""

from __future__ import annotations

import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgpack
import trio

from amqp_server.cluster.definitions.catalog import ClusterCatalog
from amqp_server.cluster.definitions.cleanup import Cleanup
from amqp_server.cluster.definitions.follower import Follower
from amqp_server.cluster.definitions.freshness import Freshness
from amqp_server.cluster.dispatch import Dispatch
from amqp_server.cluster.etcd.backup import EtcdBackup
from amqp_server.cluster.etcd.client import Etcd
from amqp_server.cluster.etcd.cluster_state import ClusterState, queue_keys
from amqp_server.cluster.etcd.definition_log import DefinitionLog
from amqp_server.cluster.etcd.view import EtcdView
from amqp_server.cluster.links.messages import ASK, CLOCK, DIRECT_REPLY, LINKS, STATUS
from amqp_server.cluster.links.peers import Peer, Peers
from amqp_server.cluster.maintenance import Maintenance
from amqp_server.cluster.membership.clock_offsets import ClockOffsets
from amqp_server.cluster.membership.disk_health import DiskHealth
from amqp_server.cluster.membership.failure_detector import FailureDetector
from amqp_server.cluster.membership.members import Membership
from amqp_server.cluster.membership.rollback_guard import RollbackGuard
from amqp_server.cluster.options import ClusterOptions
from amqp_server.cluster.placement import Member
from amqp_server.cluster.queues.other_nodes import ClusterNodes
from amqp_server.cluster.queues.review import review
from amqp_server.cluster.queues.roles import TICKS_PER_S, Roles
from amqp_server.cluster.recovery.lost_and_found import LostAndFound
from amqp_server.cluster.recovery.rebuild import Rebuild
from amqp_server.cluster.replication.offer_notices import OfferNotices
from amqp_server.cluster.replication.proposals import Proposals
from amqp_server.runtime.future import Future
from amqp_server.runtime.halt import describe_bug
from amqp_server.runtime.scheduler import Timer
from amqp_server.wire.errors import AmqpError, ChannelError, ReplyCode

if TYPE_CHECKING:
    from amqp_server.cluster.node import ClusterNode

log = logging.getLogger(__name__)

TICK_MS = 1000 // TICKS_PER_S
_DIAL_S = 2
_REDIAL_S = 0.05

Service = Callable[[Any], Awaitable[object]]


class Cluster:
    def __init__(self, node: ClusterNode, options: ClusterOptions, disk: str) -> None:
        self.node = node
        self.broker = broker = node.broker
        self.options = options
        self.disk = disk
        self.id = ""
        self.services: dict[str, Service] = {}  # what peers may `ask`, by topic
        self.etcd = Etcd(options.etcd_urls, options.etcd_prefix, options.etcd_tls)
        self.view = EtcdView(self.etcd)
        port = options.socket.getsockname()[1]
        me = Member(disk, options.name, 0, options.host, port, lease_s=options.lease_s)
        self.members = Membership(self.etcd, self.view, me, node.loop.clock.now_ms)
        self.rollback_guard = RollbackGuard(broker.store, self.etcd, self.view, self.members)
        self.log = DefinitionLog(self.etcd, self.view.folder("definitions"))
        self.backup = EtcdBackup(broker.store, self.view, self.log)
        self.rebuild = Rebuild(self)
        self.disk_health = DiskHealth(broker)
        self.awaits_rebuild = trio.Event()  # before it has started
        self._borrowed_keys: set[bytes] = set()
        self.peers = Peers(node.loop, options.secret, self._identity)
        self.clocks = ClockOffsets(node.loop.clock, broker.store, self.peers, self.members)
        self.proposals = Proposals(self.etcd, self.view, self.members)
        self.offer_notices = OfferNotices(self.etcd, self.view, self.members)
        self.roles = Roles(
            broker, self.members, self.peers, self.log.values, self.proposals, review
        )
        self.lost_and_found = LostAndFound(broker, self.roles)
        self.roles.on_orphan = self.lost_and_found.take
        self.catalog = broker.catalog = ClusterCatalog(self)
        self.follower = Follower(broker, self.roles)
        self.freshness = Freshness(self)
        self.failure_detector = FailureDetector(self)
        broker.other_nodes = other_nodes = ClusterNodes(broker, self.roles)
        broker.make_queue = self.roles.new_queue
        self.cleanup = Cleanup(self)
        self.maintenance = Maintenance(self)
        self._ticker = Timer(broker.scheduler, self._tick, real_time=True)
        self._nursery: trio.Nursery | None = None
        self._dialling: set[str] = set()
        self.peers.handlers |= Dispatch(self.roles).handlers() | {
            STATUS: self.freshness.on_status,
            LINKS: self.failure_detector.on_links,
            CLOCK: self.clocks.on_ask,
            ASK: self._on_ask,
            DIRECT_REPLY: other_nodes.on_reply,
        }
        self.peers.on_linked, self.peers.on_lost = self._on_linked, self._on_lost
        self.clocks.on_set, self.clocks.on_known = self._on_clock_set, self.roles.review_all
        self.members.on_renewal = lambda: node.now(self.freshness.review)
        self.view.vet, self.rebuild.on_wait = self.rebuild.vet, self._let_operators_in

    def _identity(self) -> list[object]:
        return [self.id, self.disk, self.members.me.name, self.members.me.incarnation]

    def _let_operators_in(self, state: ClusterState) -> None:
        """A start waits for a rebuild, and it may take an operator to forget a node."""
        if self._nursery is None:
            keys = {k for k in state.definitions if msgpack.unpackb(k)[0] in ("user", "vhost")}
            self._borrowed_keys = keys
            self.node.now(lambda: self.catalog.follow(keys, state.definitions))
            self.awaits_rebuild.set()

    def _take_in_view(self) -> None:
        """Go straight to the latest definitions, since an old deletion must not be acted on."""
        before, values = self.backup.read(), self.log.values
        for _ in self.log.advance():
            pass
        self.catalog.follow(self._borrowed_keys, {})
        self.members.refresh()
        self.roles.mirrors.ahead |= self.offer_notices.queues_of(self.disk) & set(self.roles.copies)
        self.catalog.follow(set(values), values)
        self.roles.on_definitions(set(values))
        self.rebuild.heed_outdated_mark()
        self.backup.note_everything(before)
        keys = queue_keys(before.definitions)
        for queue_id in keys.keys() - self.roles.logged_ids():
            self.roles.release_copy(queue_id, keys[queue_id])
        self.freshness.review()

    def start(self, nursery: trio.Nursery) -> None:
        """From now on, follow etcd. The view must be loaded."""
        self._nursery = nursery
        self.view.on_change = lambda keys: self.node.now(lambda: self._on_view_changed(keys))
        self.node.now(self._take_in_view)
        self._ticker.set_after(TICK_MS)
        nursery.start_soon(self.view.run)

    def take_part(self, nursery: trio.Nursery) -> None:
        """This node has registered."""
        tasks = self.members.run, self.catalog.run, self.proposals.run, self.freshness.run
        for task in *tasks, self.rollback_guard.run, self._accept, self._dial_all:
            nursery.start_soon(task)
        nursery.start_soon(self.offer_notices.run, self.roles.mirrors.ahead)

    def spawn(self, task: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Does nothing once the node's tasks have ended, while its links may still be open."""
        if self._nursery is not None:
            self._nursery.start_soon(task, *arguments)

    def on_tasks_ended(self) -> None:
        self._nursery = None

    def _on_view_changed(self, keys: list[str]) -> None:
        folders = {key.partition("/")[0] for key in keys}
        self.backup.note_keys(keys)
        if folders & {"members", "live"}:
            self.members.refresh()
            self.failure_detector.review()
            self.roles.review_all()
        if "definitions" in folders:
            self.catalog.on_log_changed()
            self.rebuild.heed_outdated_mark()
            self.freshness.tell_all()
        for key in keys if "placements" in folders else ():
            queue = self.roles.queues.get(key.removeprefix("placements/"))
            placement = None if queue is None else self.proposals.placement_of(queue.id)
            if queue is not None and placement is not None:
                self.roles.set_placement(queue, placement)
        self.freshness.review()

    def _on_clock_set(self, step_ms: int) -> None:
        """Carry along what was timed while the clock was held back."""
        broker = self.broker
        broker.scheduler.now_ms += step_ms
        broker.started_ms += step_ms
        self.members.leased_until_ms += step_ms
        for queue in self.roles.queues.values():
            queue.since_ms += step_ms
        for delays in self.roles.delays.values():
            if (room := delays.delay().waiting) is not None:
                room.doubtful_until_ms += step_ms
        self.freshness.tell_all()

    def _on_linked(self, peer: Peer) -> None:
        self.clocks.ask(peer)
        self.freshness.tell(peer)
        self.failure_detector.on_linked(peer)
        self.roles.review_all()

    def _on_lost(self, peer: Peer) -> None:
        self.freshness.on_link_lost(peer)
        self.failure_detector.on_link_lost(peer)
        self.roles.on_link_lost(peer)

    def _tick(self) -> None:
        self.peers.tick()
        self.clocks.tick()
        self.freshness.tell_all()
        self.catalog.tick()
        self.roles.tick()
        self.lost_and_found.tick()
        self._watch_disk()
        self._ticker.set_after(TICK_MS)

    def _watch_disk(self) -> None:
        """Its state reaches the other nodes with this one's record in etcd."""
        health, members = self.disk_health, self.members
        health.tick()
        if health.state != members.me.disk_state:
            members.me = members.me._replace(disk_state=health.state)
            self.roles.review_all()
        may_be_stuck = self.node.links.all if health.is_hung() and self.peers.linked else {}
        health.close_stuck([link.connection for link in may_be_stuck])

    def stop(self) -> None:
        self._ticker.cancel()
        self.roles.close()
        self.peers.close()

    # Links

    async def _accept(self) -> None:
        listener = self.options.socket
        listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                sock, _ = listener.accept()
            except OSError:
                await trio.sleep(_REDIAL_S)
            else:
                self._add_link(sock, None)

    def _add_link(self, sock: socket.socket, dialled: Member | None) -> None:
        tls = self.options.accept_tls if dialled is None else self.options.dial_tls
        self.node.now(lambda: self.peers.add(sock, tls, dialled))

    async def _dial_all(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                for member in self.members.known.values():
                    if member.disk not in self._dialling and self._should_dial(member):
                        self._dialling.add(member.disk)
                        nursery.start_soon(self._dial, member)
                with trio.move_on_after(TICK_MS / 1000):
                    await self.view.changed()

    def _should_dial(self, member: Member) -> bool:
        """A wiped node leaves a member behind, at whose address it now answers with another id."""
        here = [self.members.me, *map(self.members.known.get, self.peers.linked)]
        addresses = [(each.host, each.port) for each in here if each is not None]
        is_taken = (member.host, member.port) in addresses
        return not is_taken and self.peers.should_dial(self.disk, member)

    async def _dial(self, member: Member) -> None:
        with trio.move_on_after(_DIAL_S), suppress(OSError):
            stream = await trio.open_tcp_stream(member.host, member.port)
            self._add_link(socket.socket(fileno=stream.socket.detach()), member)
        await trio.sleep(_REDIAL_S)
        self._dialling.discard(member.disk)

    # Requests between nodes that aren't about a queue's messages

    async def ask(self, peer: Peer, topic: str, payload: object) -> Any:
        """The result of one of the peer's `services`. Raises `AmqpError`, also on a lost link."""
        return await self.node.wait_for(peer.call([ASK], [topic, payload]))

    def _on_ask(self, peer: Peer, message: list[Any]) -> None:
        _, number, topic, payload = message
        future = Future()
        peer.answer_when_ready(number, future)
        self.spawn(self._serve, topic, payload, future)

    async def _serve(self, topic: str, payload: object, future: Future) -> None:
        try:
            if topic not in self.services:
                raise ChannelError(
                    ReplyCode.RESOURCE_ERROR, f"node {self.options.name} is starting"
                )
            outcome = partial(future.resolve, await self.services[topic](payload))
        except AmqpError as error:
            outcome = partial(future.fail, error)
        except Exception as error:  # it was only reading, or `Node.now` would have halted
            log.error("a bug in '%s' for another node: %s", topic, "\n".join(describe_bug(error)))
            failure = ChannelError(ReplyCode.INTERNAL_ERROR, "see the other node's log")
            outcome = partial(future.fail, failure)
        self.node.now(outcome)
