"""Make this node's broker match definitions that were changed elsewhere, or changed in vain."""

import logging
from collections.abc import Iterable
from typing import Any

import msgpack

from amqp_server.broker.auth.passwords import PasswordHash
from amqp_server.broker.auth.users import User
from amqp_server.broker.broker import Broker
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition, Stored
from amqp_server.broker.restore import RESTORERS
from amqp_server.broker.routing.destination import Binding
from amqp_server.broker.session import Session
from amqp_server.broker.vhost import BUILT_IN_EXCHANGES, VirtualHost
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.queues.delay_queue import DelayQueue, delayed_key
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.cluster.queues.roles import Roles
from amqp_server.wire.errors import ChannelError
from amqp_server.wire.tables import Table

log = logging.getLogger(__name__)

_ORDER = ["vhost", "user", "policy", "exchange", "delays", "queue", "binding", "client"]


def _stand_in(vhost: VirtualHost, client: str, user: str) -> Session:
    """For a connection to another node, which owns a queue or holds a client id."""
    return Session(vhost, User(user, PasswordHash(), []), client)


class Follower:
    def __init__(self, broker: Broker, roles: Roles) -> None:
        self._broker = broker
        self._roles = roles
        self._lost_bindings = False

    def follow(self, keys: Iterable[bytes], values: dict[bytes, bytes]) -> None:
        """Bring what is under `keys` in line with `values`. Nothing else changes."""
        self._lost_bindings = False
        self._follow(keys, values)
        if self._lost_bindings:  # to something that was made anew, which may have them again
            self._follow([key for key in values if msgpack.unpackb(key)[0] == "binding"], values)

    def _follow(self, keys: Iterable[bytes], values: dict[bytes, bytes]) -> None:
        by_kind: dict[str, list[tuple[list[Any], bytes | None]]] = {}
        for packed in keys:
            kind, *key = msgpack.unpackb(packed)
            by_kind.setdefault(kind, []).append((key, values.get(packed)))
        for kind in reversed(_ORDER):
            for key, value in by_kind.get(kind, []):
                if value is None:
                    self._remove(kind, key)
        for kind in _ORDER:
            for key, value in by_kind.get(kind, []):
                if value is not None:
                    self._put(kind, key, msgpack.unpackb(value))
            if kind == "policy" and kind in by_kind:
                self._finish_short_policy_updates()

    def _finish_short_policy_updates(self) -> None:
        """As at a start, before the queues come. Otherwise a pass would go through them all."""
        for vhost in self._broker.vhosts.values():
            if not vhost.queues and vhost.exchanges.keys() <= BUILT_IN_EXCHANGES.keys():
                vhost.policy_updates.finish()

    def _remove(self, kind: str, key: list[Any]) -> None:
        broker, vhost = self._broker, self._broker.vhosts.get(key[0])
        if kind == "user":
            if key[0] in broker.users.by_name:
                broker.users.delete(broker.users.by_name[key[0]])
        elif vhost is None:
            return
        elif kind == "vhost":
            broker.delete_vhost(vhost)
        elif kind == "policy" and key[1] in vhost.policies:
            vhost.delete_policy(key[1])
        elif kind == "exchange" and key[1] in vhost.exchanges:
            vhost.delete_exchange(vhost.exchanges[key[1]])
        elif kind == "delays":
            self._roles.delete_delays(*key)
        elif kind == "queue" and key[1] in vhost.queues:
            vhost.delete_queue(vhost.queues[key[1]])
        elif kind == "client" and key[1] in vhost.client_ids:
            vhost.client_ids[key[1]].release_client_id(key[1])
        elif kind == "binding":
            _unbind(vhost, *key[1:])

    def _put(self, kind: str, key: list[Any], stored: Stored) -> None:
        if kind == "exchange":
            self._put_exchange(self._broker.vhosts[key[0]], key[1], stored)
        elif kind == "queue":
            self._put_queue(self._broker.vhosts[key[0]], key[1], stored)
        elif kind == "delays":
            self._put_delays(self._broker.vhosts[key[0]], key[1], stored)
        elif kind == "client":
            self._remove(kind, key)
            _stand_in(self._broker.vhosts[key[0]], *stored["holder"]).hold_client_id(key[1])
        else:
            try:
                RESTORERS[kind](self._broker, stored, *key)
            except ChannelError as error:
                if kind != "binding":
                    raise
                # A merge of two histories can give it an exchange of another type.
                log.warning("a binding from exchange '%s' has no effect: %s", key[1], error)
            self._broker.version += 1

    def _put_exchange(self, vhost: VirtualHost, name: str, stored: Stored) -> None:
        current = vhost.exchanges.get(name)
        if current is not None:
            if current.definition.encode() == stored:
                return
            vhost.delete_exchange(current)
            self._lost_bindings = True
        waiting = vhost.store.definition(delayed_key(vhost.name, name))
        vhost.add_exchange(ExchangeDefinition.decode(vhost.name, name, stored), waiting)

    def _put_delays(self, vhost: VirtualHost, name: str, stored: Stored) -> None:
        roles = self._roles
        current = roles.delays.get((vhost.name, name))
        if current is None or current.id != stored["id"]:
            roles.delete_delays(vhost.name, name)
            home = Placement(*stored["home"])
            roles.delays[vhost.name, name] = DelayQueue(roles, vhost, name, stored["id"], home)

    def _put_queue(self, vhost: VirtualHost, name: str, stored: Stored) -> None:
        queue, definition = vhost.queues.get(name), QueueDefinition.decode(vhost.name, name, stored)
        if isinstance(queue, ClusterQueue) and queue.id != stored["id"]:
            vhost.delete_queue(queue)
            self._lost_bindings, queue = True, None
        if queue is None:
            home, owner = Placement(*stored["home"]), stored["owner"]
            queue = ClusterQueue(self._roles, vhost, definition, stored["id"], home)
            vhost.add_queue(queue, None if owner is None else _stand_in(vhost, *owner))
        if definition.terms is not None:
            queue.set_terms(definition.terms)


def _unbind(vhost: VirtualHost, source: str, kind: str, name: str, key: str, table: bytes) -> None:
    exchange = vhost.exchanges.get(source)
    destination = vhost.queues.get(name) if kind == "queue" else vhost.exchanges.get(name)
    if exchange is not None and destination is not None:
        vhost.unbind(Binding(exchange, destination, key, Table(table)))
