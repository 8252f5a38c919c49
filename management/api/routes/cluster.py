"""Drain, promote and forget the nodes of a cluster."""

from typing import TYPE_CHECKING

from amqp_server.management.api.call import Call, Role, Routes
from amqp_server.management.api.errors import bad_request, not_found, unavailable
from amqp_server.management.api.leaders import queue_reference
from amqp_server.management.api.peers import linked_peers
from amqp_server.management.definitions.fields import Json

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster
    from amqp_server.cluster.links.peers import Peer
    from amqp_server.cluster.queues.queue import ClusterQueue

routes = Routes(Role.ADMINISTRATOR)

_DRAIN_S = 5  # of one request; the caller repeats it while queues are still moving


def _cluster(call: Call) -> "Cluster":
    if call.cluster is None:
        raise bad_request("this broker is a single node, not part of a cluster")
    return call.cluster


async def _find_node(call: Call) -> "Peer | None":
    members, name = _cluster(call).members, call.path["node"]
    peer = next((peer for peer in linked_peers(call) if peer.name == name), None)
    if peer is not None or name == members.me.name:
        return peer
    if name in map(members.name_of, members.known):
        raise unavailable(f"node '{name}' is down or can't be reached")
    raise not_found(f"no node '{name}'")


def _in_order(queues: "list[ClusterQueue]") -> "list[ClusterQueue]":
    return sorted(queues, key=lambda queue: (queue.vhost_name, queue.name))


def _named(queues: "list[ClusterQueue]") -> list[Json]:
    return [queue_reference(queue) for queue in _in_order(queues)]


@routes.post("nodes/{node}/drain", at=_find_node)
async def drain(call: Call) -> Json:
    maintenance = _cluster(call).maintenance
    await maintenance.drain(_DRAIN_S)
    moving = maintenance.queues_on_the_move()
    staying = set(maintenance.queues_that_would_stop()).difference(moving)
    offers = maintenance.unfinished_offers()
    offering = [queue_reference(it) | {"obstacle": offers[it]} for it in _in_order(list(offers))]
    answer = {"moving": _named(moving), "staying": _named(list(staying))}
    return answer | ({"offering": offering} if offering else {})


@routes.delete("nodes/{node}/drain", at=_find_node)
async def end_drain(call: Call) -> None:
    await _cluster(call).maintenance.set_draining(False)


@routes.post("nodes/{node}/promote", at=_find_node)
async def promote(call: Call) -> Json:
    maintenance = _cluster(call).maintenance
    queues = _in_order(maintenance.queues_to_promote())
    rows = {
        queue: queue_reference(queue) | {"may_be_missing": maintenance.what_may_be_missing(queue)}
        for queue in queues
    }
    if not call.query.flag("dry_run"):
        queues = _in_order(await maintenance.promote())
    return {"queues": [rows[queue] for queue in queues]}


@routes.delete("nodes/{node}")
async def forget(call: Call) -> Json:
    maintenance, name = _cluster(call).maintenance, call.path["node"]
    step = maintenance.orphans_of if call.query.flag("dry_run") else maintenance.forget
    deleted, kept = await step(name, call.query.flag("force"))
    return {"queues": _named(deleted)} | ({"kept": _named(kept)} if kept else {})
