"""Health checks: 200 with status "ok", or 503 with status "failed" and a reason."""

from collections.abc import Iterator

from starlette.responses import Response

from amqp_server.management.api.call import Call, Routes, find
from amqp_server.management.api.errors import CUT_OFF
from amqp_server.management.api.leaders import count_without_quorum
from amqp_server.management.api.responses import json_response
from amqp_server.management.api.routes.overview import count_damaged, listener_view
from amqp_server.management.api.stored_messages import disk_trouble, read_error
from amqp_server.management.api.views import node_name, running_nodes
from amqp_server.management.definitions.fields import Fields

Trouble = tuple[str, str, str | None]  # a node's name, a resource, and what is wrong, if anything

routes = Routes()

_PROTOCOLS = {"amqp091": "amqp", "amqp0-9-1": "amqp", "amqps": "amqp/ssl"}


def _verdict(failure: str | None, **details: object) -> Response:
    if failure:
        return json_response({"status": "failed", "reason": failure, **details}, 503)
    return json_response({"status": "ok", **details})


def _troubles(call: Call) -> Iterator[Trouble]:
    cluster, me = call.cluster, node_name(call.node)
    for key, reason in call.broker.alarms.reasons.items():
        resource, _, disk = key.partition(" on ")  # another node's is `RESOURCE on DISK`
        yield cluster.members.name_of(disk) if cluster and disk else me, resource, reason
    yield me, "disk reads", read_error(call.broker)
    yield me, "disk speed", disk_trouble(call)
    if cluster is not None:
        yield me, "etcd", cluster.members.trouble
        for member in cluster.members.live.values():
            if member.disk_state and member.disk != cluster.disk:
                yield member.name, "disk speed", f"the disk of {member.name} is slow or failing"


def _alarm_verdict(call: Call, only_node: str | None, *more: Trouble) -> Response:
    raised, reasons = [], []
    for node, resource, reason in [*_troubles(call), *more]:
        if reason and only_node in (None, node):
            raised.append({"node": node, "resource": resource})
            reasons.append(reason)
    return _verdict(", ".join(reasons), alarms=raised) if raised else _verdict(None)


@routes.get("health/checks/alarms")
async def alarms(call: Call) -> Response:
    """A lack of copies is no node's own fault, so the checks of one node leave it out."""
    count = await count_without_quorum(call)
    reason = f"too few copies to confirm, in {count} of the queues" if count else None
    return _alarm_verdict(call, None, (node_name(call.node), "quorum", reason))


@routes.get("health/checks/local-alarms", "healthchecks/node")
def local_alarms(call: Call) -> Response:
    return _alarm_verdict(call, node_name(call.node))


@routes.get("health/checks/storage")
async def storage(call: Call) -> Response:
    """Whether this node has messages that are damaged, or a disk that is slow or failing."""
    problems = [read_error(call.broker)]
    if count := await count_damaged(call):
        problems.append(f"{count} messages are set aside as damaged; see `amqp-server data repair`")
    return _verdict("; ".join(filter(None, problems)) or disk_trouble(call))


@routes.get("healthchecks/node/{node}")
def named_node(call: Call) -> Response:
    running, name = running_nodes(call), call.path["node"]
    return _alarm_verdict(call, name) if find(running, name) else _verdict("the node is down")


@routes.get("aliveness-test/{vhost}")
def aliveness(call: Call) -> Response:
    call.vhost()
    return _alarm_verdict(call, None)


def _why_not_serving(call: Call) -> str | None:
    if call.broker.is_stopping:
        return "the broker is stopping"
    is_current = call.node.now(call.broker.catalog.is_current)
    return None if is_current else CUT_OFF


@routes.get("health/checks/virtual-hosts")
def virtual_hosts(call: Call) -> Response:
    """They can't fail singly: all of them serve, or none."""
    return _verdict(_why_not_serving(call))


@routes.get("health/checks/is-in-service", "health/checks/ready-to-serve-clients")
def in_service(call: Call) -> Response:
    cluster = call.cluster
    if cluster is not None and cluster.disk_health.is_hung():
        return _verdict(cluster.disk_health.trouble)
    is_drained = cluster is not None and cluster.members.me.is_draining
    return _verdict(_why_not_serving(call) or ("the node is drained" if is_drained else None))


@routes.get("health/checks/node-is-mirror-sync-critical", "health/checks/node-is-quorum-critical")
def is_critical(call: Call) -> Response:
    """Whether a queue that should have mirrors would stop confirming without this node."""
    queues = call.cluster.maintenance.queues_that_need_it() if call.cluster else []
    if not queues:
        return _verdict(None)
    named = [
        {"virtual_host": q.vhost.name, "name": q.name} for q in queues if call.may_see(q.vhost.name)
    ]
    return _verdict("some queues have too few copies in sync to do without this node", queues=named)


def _listening(call: Call, key: str, wanted: list[object]) -> Response:
    found = [listener_view(call, port)[key] for port in call.node.ports]
    for missing in wanted:
        if missing not in found:
            return _verdict("No active listener", missing=missing, **{f"{key}s": found})
    return _verdict(None, **{key: wanted[0]})


@routes.get("health/checks/port-listener/{port}")
def port_listener(call: Call) -> Response:
    return _listening(call, "port", [Fields(call.path).number("port")])


@routes.get("health/checks/protocol-listener/{protocols}")
def protocol_listener(call: Call) -> Response:
    names = call.path["protocols"].lower().split(",")
    return _listening(call, "protocol", [_PROTOCOLS.get(name, name) for name in names])
