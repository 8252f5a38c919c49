"""The broker as a whole, and its nodes."""

import os
import resource
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import psutil
import trio
from starlette.responses import Response

from amqp_server.exchanges.registry import ROUTERS
from amqp_server.management.api import leaders, views
from amqp_server.management.api.call import Call, Role, Routes, find
from amqp_server.management.api.pacing import total
from amqp_server.management.api.peers import gather, shared, summed
from amqp_server.management.api.rates import DEPTHS
from amqp_server.management.api.responses import in_order, list_rows, paced
from amqp_server.management.api.routes.connections import visible_connections
from amqp_server.management.api.stored_messages import disk_trouble, read_error
from amqp_server.management.definitions.export import RABBITMQ_VERSION, VERSIONS
from amqp_server.management.definitions.fields import Json
from amqp_server.server.listeners import Port
from amqp_server.server.node import IS_COMPILED

routes = Routes()

_EXCHANGE_TYPES = [{"name": name, "enabled": True} for name in ROUTERS]


def listener_view(call: Call, port: Port) -> Json:
    return {
        "node": views.node_name(call.node),
        "protocol": "amqp/ssl" if port.scheme == "amqps" else port.scheme,
        "ip_address": port.address[0],
        "port": port.address[1],
        "tls": port.tls is not None,
    }


def _definition_totals(call: Call) -> dict[str, int]:
    vhosts = call.vhosts()
    return {
        "exchanges": sum(len(vhost.exchanges) for vhost in vhosts),
        "queues": sum(len(vhost.queues) for vhost in vhosts),
    }


async def object_totals(call: Call) -> dict[str, int]:
    """Count this node's connections, channels and consumers, and all exchanges and queues."""
    connections = await visible_connections(call)
    channels = (channel for each in connections for channel in each.open_channels())
    consumer_counts = await paced(channels, lambda channel: len(channel.deliveries.consumers))
    return {
        "connections": len(connections),
        "channels": len(consumer_counts),
        "consumers": sum(consumer_counts),
        **_definition_totals(call),
    }


async def summed_measures(call: Call) -> views.Measures:
    sums: views.Measures = dict.fromkeys(DEPTHS, (0, 0.0))
    for vhost in call.vhosts():
        for name, (count, rate) in (await call.rates.measure_vhost(vhost)).items():
            count_so_far, rate_so_far = sums.get(name, (0, 0.0))
            sums[name] = count_so_far + count, round(rate_so_far + rate, 1)
    return sums


async def count_damaged(call: Call) -> int:
    """How many messages this node has set aside as damaged."""
    return await total(list(call.broker.store.backlogs.values()), attrgetter("damaged"))


async def _count_visible_damage(call: Call) -> int:
    count = 0
    for vhost in call.vhosts() if await count_damaged(call) else ():
        count += await total(list(vhost.queues.values()), lambda queue: queue.figures().damaged)
        count += await total(
            list(vhost.exchanges.values()),
            lambda exchange: sum(each.damaged for each in leaders.delayed_backlogs(exchange)),
        )
    return count


@shared("overview share")
async def _share(call: Call, _: None) -> Json:
    """What this node adds to the overview."""
    measures, totals = await summed_measures(call), await object_totals(call)
    ports = call.node.ports if Role.MONITOR.includes(call.user) else []
    figures = {
        "object_totals": {kind: totals[kind] for kind in ("connections", "channels", "consumers")},
        "queue_totals": views.with_details({name: measures.pop(name) for name in DEPTHS}),
        "messages_damaged": await _count_visible_damage(call),
        "message_stats": views.with_details(measures),
    }
    return {
        "figures": figures,
        "short": await leaders.count_short_of_copies(call),
        "listeners": [listener_view(call, port) for port in ports],
    }


@routes.get("overview")
async def overview(call: Call) -> Json:
    shares = await gather(call, _share)
    listeners = [listener for share in shares for listener in share["listeners"]]
    view = {
        **VERSIONS,
        "management_version": RABBITMQ_VERSION,
        "compiled": IS_COMPILED,
        "now_ms": call.node.loop.clock.now_ms(),
        "node": views.node_name(call.node),
        "cluster_name": views.cluster_name(call.node),
        "rates_mode": "basic",
        "exchange_types": _EXCHANGE_TYPES,
        **summed(share["figures"] for share in shares),
        "listeners": listeners,
        "contexts": [each | {"path": "/"} for each in listeners if "http" in each["protocol"]],
    }
    view["object_totals"] |= _definition_totals(call)
    if cluster := call.cluster:
        short = sum(share["short"] for share in shares)
        down = await leaders.count_down(call)
        view["cluster"] = {"queues_down": down, "queues_short_of_copies": short}
        if count := await leaders.count_without_quorum(call):
            view["cluster"]["queues_without_quorum"] = count
        if cluster.members.loss is not None:
            view["cluster"]["etcd_loss"] = cluster.members.loss
    return view


@routes.get("cluster-name")
def get_cluster_name(call: Call) -> Json:
    return {"name": views.cluster_name(call.node)}


def _size_bytes(folder: Path) -> int:
    """0 if the folder can't be listed just now, as when there is no descriptor to spare."""
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                total += entry.stat().st_size
    return total


def _count_descriptors() -> int:
    try:
        return psutil.Process().num_fds()
    except OSError:  # counting them takes one, so they are all in use
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@shared("overview node_view")
async def node_view(call: Call, _: None = None) -> Json:
    node, alarms = call.node, call.broker.alarms.reasons
    resources, data_dir = node.resources, node.settings.data_dir
    return {
        "data_bytes": await trio.to_thread.run_sync(_size_bytes, data_dir),
        "fd_used": await trio.to_thread.run_sync(_count_descriptors),
        "fd_total": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "name": views.node_name(call.node),
        "type": "disc",
        "running": True,
        "partitions": [],
        "os_pid": str(os.getpid()),
        "processors": os.cpu_count(),
        "uptime": node.loop.clock.now_ms() - call.broker.started_ms,
        "mem_used": resources.memory_bytes,
        "mem_limit": resources.memory_limit_bytes,
        "mem_alarm": "memory" in alarms,
        "disk_free": resources.disk_free_bytes,
        "disk_free_limit": resources.disk_free_limit_bytes,
        "disk_free_alarm": "disk" in alarms,
        "sockets_used": len(node.links.all),
        "sync_ms": round(node.storage.journal.sync_ms, 3),
        "messages_damaged": await count_damaged(call),
        "read_error": read_error(call.broker),
        "disk_trouble": disk_trouble(call),
        "disk_hung_alarm": call.broker.alarms.hung_disk is not None,
        "data_dir": str(data_dir),
        "exchange_types": _EXCHANGE_TYPES,
        **await _membership(call),
    }


async def _membership(call: Call) -> Json:
    cluster = call.cluster
    if cluster is None:
        return {}
    members, linked = cluster.members, cluster.peers.linked
    unlinked = members.live.keys() - linked.keys() - {cluster.disk}
    return {
        "partitions": sorted(map(members.name_of, unlinked)),
        "being_drained": members.me.is_draining,
        "queues_led": await leaders.count_led(call),
        "etcd_trouble": members.trouble,
    }


async def _nodes(call: Call) -> dict[str, Json]:
    """Every node's view, by name.

    A node that doesn't answer has no figures. It counts as running while it has its lease in etcd.
    """
    running = views.running_nodes(call)
    silent = {name: {"name": name, "type": "disc", "running": running[name]} for name in running}
    return silent | {view["name"]: view for view in await gather(call, node_view)}


@routes.get("nodes", role=Role.MONITOR)
async def list_nodes(call: Call) -> Response:
    return await list_rows(call, in_order(await _nodes(call)))


@routes.get("nodes/{node}", role=Role.MONITOR)
async def get_node(call: Call) -> Json:
    return find(await _nodes(call), call.path["node"])
