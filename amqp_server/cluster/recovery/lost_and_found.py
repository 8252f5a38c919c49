"""Give a queue to the messages that this node holds, and that no definition accounts for.

A copy is dropped when the node sees its queue deleted. Any other that is left without a queue was
declared in a part of etcd's history that is gone, so it is kept where an operator can get at it.
"""

import logging

import msgpack

from amqp_server.broker.definitions import QueueDefinition, encode_vhost, vhost_key
from amqp_server.broker.queues.types import DEFAULT_TYPE
from amqp_server.broker.salvage import LOST_AND_FOUND
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.queues.queue import shared_form
from amqp_server.cluster.queues.roles import Roles
from amqp_server.cluster.replication.copies import MESSAGES, WAITING, Copy
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.store import Store

log = logging.getLogger(__name__)


class LostAndFound:
    """Each step can be repeated after a crash."""

    def __init__(self, store: Store, roles: Roles) -> None:
        self._store = store
        self._roles = roles
        self._copy_ids = roles.copies.keys() - roles.logged_ids()
        self._delayed_keys = []
        self._backlogs = [held for id in self._copy_ids for held in roles.copies[id].present()]
        for key, saved in store.definitions():
            if key[0] == "delayed" and not roles.has_exchange(key[1], key[2]):
                self._delayed_keys.append(key)
                self._backlogs.append((WAITING, store.backlogs[saved]))

    def _id(self, backlog: Backlog) -> str:
        return f"{self._roles.members.me.disk}-found-{backlog.id}"

    def _name(self, backlog: Backlog) -> str:
        return f"recovered-{self._roles.members.me.name}-{self._id(backlog)[:6]}-{backlog.id}"

    def definitions(self, existing: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Those that the cluster needs, and doesn't have yet."""
        me = self._roles.members.me
        wanted: dict[bytes, dict[str, object]] = {}
        for backlog in [backlog for _, backlog in self._backlogs if backlog.ready]:
            wanted[msgpack.packb(vhost_key(LOST_AND_FOUND))] = encode_vhost(
                "", [], DEFAULT_TYPE, {}
            )
            queue = QueueDefinition(LOST_AND_FOUND, self._name(backlog), DEFAULT_TYPE)
            home = Placement(0, 0, me.disk, {me.disk: me.incarnation})
            wanted[msgpack.packb(queue.key())] = shared_form(queue, self._id(backlog), home)
        return {key: msgpack.packb(value) for key, value in wanted.items() if key not in existing}

    def hand_over(self) -> None:
        """Once the definitions are in the log, make each backlog the copy of its new queue."""
        for id in self._copy_ids:
            self._roles.copies.pop(id).forget()
        for key in self._delayed_keys:
            self._store.undefine(key)
        for role, backlog in self._backlogs:
            if not backlog.ready:
                self._store.drop_backlog(backlog)
                continue
            copy = self._roles.copies[self._id(backlog)] = Copy(
                self._store, self._id(backlog), True
            )
            copy.backlogs[WAITING if role == WAITING else MESSAGES] = backlog
            copy.save()
            log.warning(
                "no queue of the cluster accounts for %d messages on this node; they are now in "
                "queue '%s' in vhost '%s'",
                backlog.ready,
                self._name(backlog),
                LOST_AND_FOUND,
            )
