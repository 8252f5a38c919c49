"""Where a cluster's queues are. A queue's messages and figures are on the node that leads it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import trio

from amqp_server.broker.queues.local import LocalQueue
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.delays import Delay
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.management.api.call import Call
from amqp_server.management.api.errors import unavailable
from amqp_server.management.api.pacing import total
from amqp_server.management.definitions.fields import Json
from amqp_server.persistence.backlog import Backlog
from amqp_server.server.node import Node

if TYPE_CHECKING:
    from amqp_server.cluster.links.peers import Peer
    from amqp_server.cluster.node import ClusterNode
    from amqp_server.cluster.queues.queue import ClusterQueue

_FAILOVER_S = 6
_POLL_S = 0.05


def _clustered(queue: Queue) -> "ClusterQueue | None":
    return cast("ClusterQueue", queue) if queue.context.services.catalog.is_shared else None


def queue_reference(queue: Queue) -> Json:
    """The queue of a delayed exchange goes by the exchange's name."""
    kind = {} if queue.kind == "queue" else {"kind": "delayed exchange"}
    return {"vhost": queue.vhost_name, "name": queue.name} | kind


async def _count(call: Call, is_counted: "Callable[[ClusterQueue], bool]") -> int:
    """Among the queues of the virtual hosts that the user may see, and their delayed exchanges."""
    cluster, vhosts = call.cluster, set(call.vhosts())
    queues = [] if cluster is None else list(cluster.roles.queues.values())
    return await total(queues, lambda queue: queue.vhost in vhosts and is_counted(queue))


async def count_without_quorum(call: Call) -> int:
    """The quorum queues and delayed exchanges that can't confirm for lack of copies."""
    return await _count(call, lambda queue: queue.lacks_quorum())


async def count_short_of_copies(call: Call) -> int:
    """How many of the queues that this node leads have fewer copies than they should."""

    def is_short(queue: Queue) -> bool:
        if not ((queue.policy or queue.type.is_replicated) and is_led_here(queue)):
            return False
        return bool(copies_view(call.node, queue).get("copies_missing"))

    return await _count(call, is_short)


async def count_led(call: Call) -> int:
    vhosts = list(call.broker.vhosts.values())
    return await total((it for vhost in vhosts for it in list(vhost.queues.values())), is_led_here)


async def count_down(call: Call) -> int:
    return await _count(call, lambda queue: queue.is_down())


def is_led_here(queue: Queue) -> bool:
    return queue.local is not None


def messages_of(queue: Queue) -> LocalQueue:
    """For a request that has been brought to the queue's leader."""
    if not isinstance(queue.local, LocalQueue):
        raise unavailable(f"{queue.describe()} has just moved to another node; try again")
    return queue.local


def delay_queue(exchange: Exchange) -> Queue | None:
    """In a cluster, the queue that keeps a durable delayed exchange's messages."""
    queue = exchange.delay.mirrored() if isinstance(exchange.delay, Delay) else None
    return queue if isinstance(queue, Queue) else None


def delayed_backlogs(exchange: Exchange) -> list[Backlog]:
    """Those on this node: of messages that aren't mirrored, and of those that it leads."""
    queue = delay_queue(exchange)
    rooms = [
        exchange.delay.waiting if isinstance(exchange.delay, Delay) else None,
        messages_of(queue).waiting if queue and is_led_here(queue) else None,
    ]
    return [room.backlog for room in rooms if room is not None]


def leader_of(call: Call, queue: Queue) -> "Peer | None":
    """The other node that leads it, if there is a link to that."""
    cluster, it = call.cluster, _clustered(queue)
    if cluster is None or it is None or it.is_down():
        return None
    return cluster.peers.linked.get(it.placement.leader)


async def find_leader(call: Call) -> "Peer | None":
    """Of the queue in the path; None for this node. A failover is waited for."""
    queue = call.queue()
    with trio.move_on_after(_FAILOVER_S):
        while not is_led_here(queue):
            queue.require_existing()
            if queue.is_down():
                raise unavailable(cast("ClusterQueue", queue).failover.unavailable().detail)
            if peer := leader_of(call, queue):
                return peer
            await trio.sleep(_POLL_S)
        return None
    raise unavailable(f"the leader of {queue.describe()} can't be reached")


def copies_view(node: Node, queue: Queue) -> Json:
    """Only its leader knows a queue's mirrors; to any other node it is down or unreachable."""
    it = _clustered(queue)
    if it is None:
        return {}
    cluster = cast("ClusterNode", node).cluster
    name_of, wanted = cluster.members.name_of, it.copies_wanted()
    leader = name_of(it.placement.leader)
    view: Json = {"node": leader, "copies_wanted": wanted}
    if holders := cluster.offer_notices.holders_of(it.id):
        view["offered_by"] = sorted(map(name_of, holders))
    if it.is_down():
        view |= {"state": "down", "reason": it.failover.trouble, "copies_missing": wanted}
    elif it.failover.leader is None:
        view |= {"state": "unreachable", "reason": f"its leader {leader} does not answer"}
    elif it.lacks_quorum():
        reason = f"a confirm needs {it.rule().min_copies} copies, and too few are in sync"
        view |= {"state": "minority", "reason": reason}
    if it.failover.leader is None:
        return view | {"slave_nodes": [], "synchronised_slave_nodes": []}
    sessions = it.failover.leader.machine.sessions
    level = [d for d, each in sessions.items() if each.is_complete and d in it.placement.in_sync]
    copied = {name_of(d): each.copied_bytes for d, each in sessions.items() if d not in level}
    mirrors = sorted(map(name_of, level))
    if it.type.is_replicated:
        members = sorted(map(name_of, it.placement.in_sync))
        view |= {"leader": leader, "members": members, "online": sorted([leader, *mirrors])}
    return view | {
        "slave_nodes": sorted([*mirrors, *copied]),
        "synchronised_slave_nodes": mirrors,
        "syncing": [{"node": name, "copied_bytes": copied[name]} for name in sorted(copied)],
        "copies_missing": max(0, wanted - 1 - len(mirrors)),
    }
