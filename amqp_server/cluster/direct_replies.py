"""Carry a direct reply to its requester's node, which the reply's key names."""

# Compiled with mypyc.

from typing import Any

from amqp_server.broker.broker import Broker
from amqp_server.broker.routing.destination import ACCEPTED, REFUSED, Destination
from amqp_server.broker.routing.routes import REPLY_PREFIX
from amqp_server.broker.vhost import VirtualHost
from amqp_server.cluster.links.messages import DIRECT_REPLY
from amqp_server.cluster.links.peers import Peer, Peers
from amqp_server.frontends.amqp091.direct_reply import MAX_UNSENT_BYTES
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import to_text


class _Requester(Destination):
    def __init__(self, peer: Peer, vhost: str, key: bytes) -> None:
        super().__init__("reply", to_text(key), False)
        self._peer = peer
        self._head = [DIRECT_REPLY, vhost, key]

    def publish(self, message: Message, summary: Summary) -> int:
        if self._peer.link.unsent_bytes() > MAX_UNSENT_BYTES:
            return REFUSED
        parts = [message.address, message.header, message.body]
        self._peer.send([*self._head, *parts], message.memory_bytes)
        return ACCEPTED


class DirectReplies:
    def __init__(self, broker: Broker, peers: Peers) -> None:
        self._broker = broker
        self._peers = peers

    def requester(self, vhost: VirtualHost, key: bytes) -> Destination | None:
        disk = to_text(key.removeprefix(REPLY_PREFIX).partition(b".")[0])
        peer = self._peers.linked.get(disk)
        return None if peer is None else _Requester(peer, vhost.name, key)

    def on_reply(self, _: Peer, message: list[Any]) -> None:
        vhost_name, key, address, header, body = message[1:]
        vhost = self._broker.vhosts.get(vhost_name)
        requester = None if vhost is None else vhost.routing.addressable.get(key)
        if requester is not None:
            reply = Message(address, header, body, self._broker.scheduler.now_ms)
            requester.publish(reply, Summary(header))
