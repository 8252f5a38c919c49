"""Drain, promote and forget the nodes of a cluster."""

from typing import TYPE_CHECKING, cast

from management.api.call import ADMINISTRATOR, Call, Routes
from management.api.errors import bad_request, not_found, unavailable
from management.api.peers import cluster_of, linked_peers
from management.definitions.fields import Json

if TYPE_CHECKING:
    from amqp_server.cluster.node import ClusterNode
    from amqp_server.cluster.peers import Peer
    from amqp_server.cluster.queue import ClusterQueue

routes = Routes(ADMINISTRATOR)

_DRAIN_S = 5  # of one request; the caller repeats it while queues are still moving


def _node(call: Call) -> "ClusterNode":
    if cluster_of(call) is None:
        raise bad_request("this broker is a single node, not part of a cluster")
    return cast("ClusterNode", call.node)


async def _find_node(call: Call) -> "Peer | None":
    members, name = _node(call).cluster.members, call.path["node"]
    peer = next((peer for peer in linked_peers(call) if peer.name == name), None)
    if peer is not None or name == members.me.name:
        return peer
    if name in map(members.name_of, members.known):
        raise unavailable(f"node '{name}' is down or can't be reached")
    raise not_found(f"no node '{name}'")


def _named(queues: "list[ClusterQueue]") -> list[Json]:
    names = sorted((queue.vhost.name, queue.name) for queue in queues)
    return [{"vhost": vhost, "name": name} for vhost, name in names]


@routes.post("nodes/{node}/drain", at=_find_node)
async def drain(call: Call) -> Json:
    node = _node(call)
    heirs, led = node.cluster.steward.heirs, await node.drain(_DRAIN_S)
    return {
        "moving": _named([queue for queue in led if heirs(queue)]),
        "staying": _named([queue for queue in led if not heirs(queue)]),
    }


@routes.delete("nodes/{node}/drain", at=_find_node)
async def end_drain(call: Call) -> None:
    await _node(call).set_draining(False)


@routes.post("nodes/{node}/promote", at=_find_node)
async def promote(call: Call) -> Json:
    node = _node(call)
    is_dry = call.query.flag("dry_run")
    return {"queues": _named(node.queues_to_promote() if is_dry else await node.promote())}


@routes.delete("nodes/{node}")
async def forget(call: Call) -> Json:
    node, name = _node(call), call.path["node"]
    if call.query.flag("dry_run"):
        return {"queues": _named(node.queues_only_on(node.disks_to_forget(name)))}
    return {"queues": _named(await node.forget(name))}
