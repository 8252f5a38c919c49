"""The broker as a whole: what its virtual hosts share."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from amqp_server.broker.auth.users import Users
from amqp_server.broker.definitions import QueueDefinition
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.quota import Quota
from amqp_server.broker.routing.publisher import Publisher
from amqp_server.broker.routing.routes import OtherNodes
from amqp_server.broker.services import Services
from amqp_server.broker.vhost import VirtualHost, open_queue
from amqp_server.persistence.store import Store
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future

MAX_MESSAGE_BYTES: Final = 128 * 1024 * 1024
MAX_UNACKED: Final = 500_000  # on one channel, whatever its prefetch


class Broker(Services):
    def __init__(self, store: Store, now_ms: int) -> None:
        super().__init__(store, now_ms)
        self.started_ms = now_ms
        self.max_message_bytes = MAX_MESSAGE_BYTES
        self.max_unacked = MAX_UNACKED
        self.quota = Quota()
        self.vhosts: dict[str, VirtualHost] = {}
        self.users = Users(self)
        # A cluster replaces these two, and `catalog`, before there is any virtual host.
        self.make_queue: Callable[[VirtualHost, QueueDefinition], Queue] = open_queue
        self.other_nodes = OtherNodes()
        self.publisher_class: type[Publisher] = Publisher

    def add_vhost(self, name: str) -> VirtualHost:
        """The virtual host of that name, made if need be."""
        if name not in self.vhosts:
            self.catalog.rely_on("vhost", name)
            self.vhosts[name] = VirtualHost(self, name)
            self.vhosts[name].save()
        return self.vhosts[name]

    def delete_vhost(self, vhost: VirtualHost) -> None:
        """It loses its name at once. A new one of that name is postponed until all is gone."""
        self.catalog.require_no_import()
        self.catalog.spread(self._deleting_vhost(vhost), True)

    def _deleting_vhost(self, vhost: VirtualHost) -> Steps:
        del self.vhosts[vhost.name]
        ended = Future()
        token = self.catalog.reserve("vhost", vhost.name, "", ended)
        yield from vhost.deleting_all(f"vhost '{vhost.name}' is deleted")
        yield from self.users.forgetting_vhost(vhost.name)
        self.catalog.release(token, ended)
        ended.resolve()
