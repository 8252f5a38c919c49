"""The destinations that only a cluster has: requesters on other nodes, and delay queues.

A direct reply's key names its requester's node.
"""

# Compiled with mypyc.

from typing import Any

from amqp_server.broker.broker import Broker
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.receipts import ACCEPTED, FINAL, REFUSED, Receipt
from amqp_server.broker.routing.routes import MAX_UNSENT_REPLY_BYTES, REPLY_PREFIX, OtherNodes
from amqp_server.cluster.links.messages import DIRECT_REPLY
from amqp_server.cluster.links.peers import Peer
from amqp_server.cluster.queues.roles import Roles
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import to_text


class _Requester(Destination):
    def __init__(self, peer: Peer, vhost: str, key: bytes) -> None:
        super().__init__("reply", vhost, to_text(key), False)
        self._peer = peer
        self._head = [DIRECT_REPLY, vhost, key]

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        if self._peer.link.unsent_bytes() > MAX_UNSENT_REPLY_BYTES:
            return FINAL[REFUSED]
        parts = [message.address, message.header, message.body]
        self._peer.send([*self._head, *parts], message.memory_bytes)
        return FINAL[ACCEPTED]


class ClusterNodes(OtherNodes):
    def __init__(self, broker: Broker, roles: Roles) -> None:
        self.reply_mark = roles.members.me.disk + "."
        self._broker = broker
        self._roles = roles

    def delay_queue(self, vhost: str, exchange: str) -> Destination | None:
        return self._roles.delays.get((vhost, exchange))

    def requester(self, vhost: str, key: bytes) -> Destination | None:
        disk = to_text(key.removeprefix(REPLY_PREFIX).partition(b".")[0])
        peer = self._roles.peers.linked.get(disk)
        return None if peer is None else _Requester(peer, vhost, key)

    def on_reply(self, _: Peer, message: list[Any]) -> None:
        vhost_name, key, address, header, body = message[1:]
        vhost = self._broker.vhosts.get(vhost_name)
        requester = None if vhost is None else vhost.routing.addressable.get(key)
        if requester is not None:
            reply = Message(address, header, body, self._broker.scheduler.now_ms)
            requester.publish(reply, Summary(header), False)
