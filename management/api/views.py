"""The JSON for queues, exchanges, connections, channels and consumers, with their statistics.

The field names are RabbitMQ's.
"""

import socket

from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.frontends.base import ClientChannel, ClientConnection
from amqp_server.frontends.consumer import ClientConsumer
from amqp_server.management.api import leaders
from amqp_server.management.api.call import Call
from amqp_server.management.api.rates import DEPTHS, Rates
from amqp_server.management.definitions.export import exchange_json, queue_json
from amqp_server.management.definitions.fields import Json, plain
from amqp_server.server.node import Node

_SINGLE_NAME = f"amqp-server@{socket.gethostname()}"

Measures = dict[str, tuple[int, float]]


def node_name(node: Node) -> str:
    return node.settings.node_name or _SINGLE_NAME


def running_nodes(call: Call) -> dict[str, bool]:
    """Whether each node is running, by name. In a cluster, that is whether it has its lease."""
    return call.cluster.members.running() if call.cluster else {node_name(call.node): True}


def cluster_name(node: Node) -> str:
    return node.settings.cluster_name if node.settings.etcd else _SINGLE_NAME


def with_details(measures: Measures) -> Json:
    fields: Json = {}
    for name, (total, rate) in measures.items():
        fields[name] = total
        fields[f"{name}_details"] = {"rate": rate}
    return fields


def statistics(measures: Measures) -> Json:
    """The queue depths, and `message_stats`, which RabbitMQ leaves out until there is traffic."""
    fields = with_details({name: measures.pop(name) for name in DEPTHS if name in measures})
    if any(total for total, _ in measures.values()):
        fields["message_stats"] = with_details(measures)
    return fields


def _policy(thing: Queue | Exchange) -> Json:
    policy = thing.policy
    return {
        "policy": policy and policy.name,
        "effective_policy_definition": {} if policy is None else policy.definition,
    }


def exchange_figures(rates: Rates, exchange: Exchange) -> Json:
    """An exchange's statistics on this node alone."""
    figures = statistics(rates.measure(exchange))
    if exchange.delay is not None:
        backlogs = leaders.delayed_backlogs(exchange)
        figures["messages_delayed"] = sum(it.ready + it.out - it.damaged for it in backlogs)
        figures["messages_damaged"] = sum(it.damaged for it in backlogs)
    return figures


def exchange_view(exchange: Exchange) -> Json:
    return exchange_json(exchange) | _policy(exchange)


def consumers_of(queue: Queue) -> list[ClientConsumer]:
    """The queue's consumers that are connected to this node."""
    return [each for each in queue.consumers.all if isinstance(each, ClientConsumer)]


def queue_view(rates: Rates, queue: Queue) -> Json:
    return {
        **queue_json(queue),
        **_policy(queue),
        **(_queue_figures(rates, queue) if leaders.is_led_here(queue) else {}),
        "node": node_name(rates.node),
        "state": "running",
        "exclusive": queue.owner is not None,
        **leaders.copies_view(rates.node, queue),
    }


def _queue_figures(rates: Rates, queue: Queue) -> Json:
    figures, consumers = queue.figures(), queue.consumers.all
    now_ms = rates.node.loop.clock.now_ms()
    has_oldest = figures.ready and not queue.is_deleted
    oldest_ms = leaders.messages_of(queue).backlog.oldest_ms() if has_oldest else None
    is_single = queue.settings.single_active_consumer
    active_tags = (each.tag for each in consumers if each.is_active)
    measures = rates.measure(queue)
    for name in "confirm", "return_unroutable", "drop_unroutable":  # these happen to channels
        del measures[name]
    return {
        **statistics(measures),
        "consumers": len(consumers),
        "consumers_at_prefetch": sum(0 < each.prefetch <= each.unacked for each in consumers),
        "exclusive_consumer_tag": next((c.tag for c in consumers if c.exclusive), None),
        "single_active_consumer_tag": next(active_tags, None) if is_single else None,
        "messages_delayed": figures.delayed,
        "messages_damaged": figures.damaged,
        "dead_letters_waiting": figures.dead_letters,
        "read_error": figures.read_error,
        "message_bytes": figures.ready_bytes + figures.unacked_bytes,
        "message_bytes_ready": figures.ready_bytes,
        "message_bytes_unacknowledged": figures.unacked_bytes,
        "message_bytes_persistent": figures.persistent_bytes,
        "oldest_message_age_ms": None if oldest_ms is None else max(0, now_ms - oldest_ms),
    }


def channel_name(channel: ClientChannel) -> str:
    return f"{channel.connection.peer.name} ({channel.number})"


def _peer(connection: ClientConnection) -> Json:
    peer = connection.peer
    return {"name": peer.name, "peer_host": peer.host, "peer_port": peer.port}


def _channel_details(rates: Rates, channel: ClientChannel) -> Json:
    return {
        "name": channel_name(channel),
        "number": channel.number,
        "node": node_name(rates.node),
        "user": channel.session.user.name,
    }


def consumer_view(rates: Rates, consumer: ClientConsumer) -> Json:
    queue, channel = consumer.queue, consumer.channel
    active = "single_active" if queue.settings.single_active_consumer else "up"
    return {
        "consumer_tag": consumer.tag,
        "queue": {"name": queue.name, "vhost": queue.vhost_name},
        "channel_details": {
            **_peer(channel.connection),
            **_channel_details(rates, channel),
            "connection_name": channel.connection.peer.name,
        },
        "ack_required": not consumer.no_ack,
        "exclusive": consumer.exclusive,
        "active": consumer.is_active,
        "activity_status": active if consumer.is_active else "waiting",
        "arguments": plain(consumer.arguments.values),
        "prefetch_count": consumer.prefetch,
        "messages_unacknowledged": consumer.unacked,
    }


def channel_consumers(rates: Rates, channel: ClientChannel) -> list[Json]:
    consumers = channel.deliveries.consumers.values()
    return [consumer_view(rates, it) for it in consumers if isinstance(it, ClientConsumer)]


def channel_view(rates: Rates, channel: ClientChannel) -> Json:
    return {
        **_channel_details(rates, channel),
        **statistics(rates.measure(channel)),
        "vhost": channel.session.vhost.name,
        "connection_details": _peer(channel.connection),
        "consumer_count": len(channel.deliveries.consumers),
        "messages_unacknowledged": channel.deliveries.unacked.count,
        **channel.describe(),
    }


def _state(connection: ClientConnection) -> str:
    if connection.session is None:
        return "closed"
    if connection.flow.is_blocked or connection.flow.is_told_of_hang:
        return "blocked"
    return "blocking" if connection.broker.alarms.is_raised else "running"


def connection_view(rates: Rates, connection: ClientConnection) -> Json:
    peer, session = connection.peer, connection.session
    return {
        **_peer(connection),
        **with_details(rates.measure(connection)),
        "node": node_name(rates.node),
        "type": "network",
        "protocol": connection.protocol,
        "state": _state(connection),
        "user": session and session.user.name,
        "vhost": session and session.vhost.name,
        "host": peer.local_host,
        "port": peer.local_port,
        "ssl": peer.uses_tls,
        "ssl_protocol": peer.tls_version and peer.tls_version.lower(),
        "peer_cert_subject": peer.certificate_name and f"CN={peer.certificate_name}",
        "auth_mechanism": peer.mechanism,
        "client_properties": plain(peer.properties),
        "user_provided_name": plain(peer.properties.get("connection_name")),
        "connected_at": connection.connected_ms,
        "channels": len(connection.open_channels()),
        **connection.describe(),
        "timeout": connection.heartbeat.interval_s,
        "send_pend": connection.output.size_bytes,
    }
