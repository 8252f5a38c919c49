"""Prometheus metrics, under RabbitMQ's names where it has one.

In a cluster each node reports its own clients and the queues that it leads, so sums are right.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from starlette.responses import Response

from amqp_server import __version__
from amqp_server.broker.queues.queue import Queue
from amqp_server.management.api import leaders
from amqp_server.management.api.call import Call, Role, Routes
from amqp_server.management.api.pacing import those
from amqp_server.management.api.responses import lazy_response, paced
from amqp_server.management.api.routes.overview import node_view, object_totals, summed_measures
from amqp_server.management.api.routes.queues import visible_queues
from amqp_server.management.api.views import cluster_name

routes = Routes(Role.MONITOR)

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_NODE = {
    "rabbitmq_process_resident_memory_bytes": "mem_used",
    "rabbitmq_resident_memory_limit_bytes": "mem_limit",
    "rabbitmq_disk_space_available_bytes": "disk_free",
    "rabbitmq_disk_space_available_limit_bytes": "disk_free_limit",
    "rabbitmq_alarms_memory_used_watermark": "mem_alarm",
    "rabbitmq_alarms_free_disk_space_watermark": "disk_free_alarm",
    "amqp_server_alarms_disk_hung": "disk_hung_alarm",
    "rabbitmq_process_open_fds": "fd_used",
    "rabbitmq_process_max_fds": "fd_total",
    "amqp_server_data_bytes": "data_bytes",
    "amqp_server_messages_damaged": "messages_damaged",
}
_TRAFFIC = {
    "received": "publish",
    "confirmed": "confirm",
    "unroutable_dropped": "drop_unroutable",
    "unroutable_returned": "return_unroutable",
    "delivered": "deliver_get",
    "delivered_consume_manual_ack": "deliver",
    "delivered_consume_auto_ack": "deliver_no_ack",
    "delivered_get_manual_ack": "get",
    "delivered_get_auto_ack": "get_no_ack",
    "get_empty": "get_empty",
    "redelivered": "redeliver",
    "acknowledged": "ack",
}
_QUEUE: dict[str, Callable[[Queue], int]] = {
    "rabbitmq_queue_messages": lambda q: q.figures().ready + q.figures().unacked,
    "rabbitmq_queue_messages_ready": lambda q: q.figures().ready,
    "rabbitmq_queue_messages_unacked": lambda q: q.figures().unacked,
    "rabbitmq_queue_messages_bytes": lambda q: q.figures().ready_bytes + q.figures().unacked_bytes,
    "rabbitmq_queue_messages_ready_bytes": lambda q: q.figures().ready_bytes,
    "rabbitmq_queue_messages_unacked_bytes": lambda q: q.figures().unacked_bytes,
    "rabbitmq_queue_consumers": lambda q: len(q.consumers.all),
    "rabbitmq_queue_messages_published_total": lambda q: q.counters.publish,
    "amqp_server_queue_messages_damaged": lambda q: q.figures().damaged,
    "amqp_server_queue_reads_failing": lambda q: int(q.figures().read_error is not None),
}


def _labels(**labels: str) -> str:
    return "{" + ",".join(f'{k}="{text.translate(_ESCAPES)}"' for k, text in labels.items()) + "}"


def _type_line(name: str) -> str:
    return f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"


def _queue_lines(queues: list[Queue], labels: list[str]) -> Iterator[str]:
    for name, read in _QUEUE.items():
        yield _type_line(name)
        for queue, its_labels in zip(queues, labels, strict=True):
            yield f"{name}{its_labels} {read(queue)}\n"
    while labels:  # freeing them all at once would take long
        del labels[-1000:]
        yield ""


async def _cluster_values(call: Call) -> dict[str, int]:
    cluster = call.cluster
    if cluster is None:
        return {}
    others = cluster.members.known.keys() - {cluster.disk}
    return {
        "rabbitmq_queues": await leaders.count_led(call),
        "rabbitmq_unreachable_cluster_peers_count": len(others - cluster.peers.linked.keys()),
        "amqp_server_etcd_reachable": int(cluster.members.trouble is None),
        "amqp_server_queues_down": await leaders.count_down(call),
        "amqp_server_queues_short_of_copies": await leaders.count_short_of_copies(call),
    }


async def _broker_lines(call: Call) -> list[str]:
    node, measures = await node_view(call), await summed_measures(call)
    values: dict[str, float] = {name: int(node[field]) for name, field in _NODE.items()}
    values["rabbitmq_erlang_uptime_seconds"] = node["uptime"] / 1000
    values["amqp_server_sync_seconds"] = node["sync_ms"] / 1000
    values["amqp_server_reads_failing"] = int(node["read_error"] is not None)
    values |= {f"rabbitmq_{kind}": count for kind, count in (await object_totals(call)).items()}
    values |= await _cluster_values(call)
    for name, field in _TRAFFIC.items():
        values[f"rabbitmq_global_messages_{name}_total"] = measures.get(field, (0, 0))[0]
    infos = {
        "rabbitmq_identity_info": _labels(
            rabbitmq_node=node["name"], rabbitmq_cluster=cluster_name(call.node)
        ),
        "amqp_server_build_info": _labels(version=__version__),
    }
    lines = [f"{_type_line(name)}{name} {value}\n" for name, value in values.items()]
    return lines + [f"{_type_line(name)}{name}{labels} 1\n" for name, labels in infos.items()]


@routes.get("/metrics", "/metrics/per-object", guest_by_default=True)
async def metrics(call: Call) -> Response:
    lines = await _broker_lines(call)
    queues = await those(await visible_queues(call), leaders.is_led_here)
    labels = await paced(queues, lambda it: _labels(vhost=it.vhost_name, queue=it.name))
    parts = chain(lines, _queue_lines(queues, labels))
    return await lazy_response(parts, "text/plain; version=0.0.4")
