"""Give a queue to the messages that this node holds, and that no definition accounts for.

A copy whose queue has ended is dropped only as far as a tombstone names its messages. The rest were
confirmed where the deleting node couldn't see it, or in a part of etcd's history that is gone. They
are kept in the virtual host `lost+found`, where an operator can get at them.

They first become a copy under a new id, and then a queue with that id is declared. After a crash in
between, that copy has no queue, and so it is found again.
"""

import logging
import secrets
from contextlib import suppress
from itertools import islice

from amqp_server.broker.broker import Broker
from amqp_server.broker.definitions import LOST_AND_FOUND, QueueDefinition, describe
from amqp_server.broker.queues.types import DEFAULT_TYPE
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.cluster.queues.roles import Roles
from amqp_server.cluster.replication.copies import MESSAGES, PURGE, WAITING, Copy, held_slots
from amqp_server.cluster.replication.replication import Records
from amqp_server.cluster.replication.seen import Seen
from amqp_server.cluster.replication.tombstones import SeenSpans
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import resolved

log = logging.getLogger(__name__)

# Taking the deleted messages out of a backlog reads those that stay. If more than so many stay,
# it is kept whole.
_MAX_SORTED_OUT = 1000


class LostAndFound:
    def __init__(self, broker: Broker, roles: Roles) -> None:
        self.undeclared: dict[str, QueueDefinition] = {}  # by the id of the copy that waits for it
        self._broker = broker
        self._roles = roles
        self._declaring = resolved()
        self._sorting = 0  # copies

    def has_unplaced(self) -> bool:
        """Whether there are messages that have yet to get their queue."""
        return self._sorting > 0 or bool(self.undeclared)

    def take(self, copy: Copy, deleted: SeenSpans, origin: str) -> None:
        """Take over a copy that has no queue, and keep all but the deleted messages."""
        self._sorting += 1
        self._broker.scheduler.chores.run(self._sort_out(copy, deleted, origin))

    def _sort_out(self, copy: Copy, deleted: SeenSpans, origin: str) -> Steps:
        """Until this ends the copy stays stored, so that a start after a crash finds it."""
        kept: list[int] = []
        for role, backlog in copy.present():
            staying = _first_outside(backlog, Seen(deleted[role]), _MAX_SORTED_OUT + 1)
            kept += [role] if staying else []
            if 0 < len(staying) <= _MAX_SORTED_OUT and len(staying) < backlog.ready:
                yield from self._purge(copy, backlog, [[PURGE, role, staying]])
        copy.forget()
        for role, backlog in copy.present():
            if role in kept:
                self._keep(backlog, WAITING if role == WAITING else MESSAGES, origin)
            else:
                self._broker.store.drop_backlog(backlog)
        self._sorting -= 1

    def _purge(self, copy: Copy, backlog: Backlog, records: Records) -> Steps:
        """If reads keep failing, the backlog is kept whole."""
        while backlog.read_error is None:
            with suppress(Unreadable):
                return copy.apply(records)
            copy.rename(secrets.token_hex(12))  # its queue may come back meanwhile
            yield self._broker.stalls.readable(backlog)

    def search_directory(self) -> None:
        """Call this at a start, once the cluster has all definitions that this node brings."""
        roles, store = self._roles, self._broker.store
        for queue_id in roles.copies.keys() - roles.logged_ids() - self.undeclared.keys():
            roles.release_copy(queue_id, None)
        for key, saved in store.definitions():
            if key[0] == "delayed" and not roles.has_exchange(key[1], key[2]):
                store.undefine(key)
                backlog = store.backlogs[saved]
                if backlog.ready:
                    self._keep(backlog, WAITING, describe("delayed exchange", key[2], key[1]))
                else:
                    store.drop_backlog(backlog)

    def _keep(self, backlog: Backlog, role: int, origin: str) -> None:
        queue_id = secrets.token_hex(12)
        copy = self._roles.copies[queue_id] = Copy(self._broker.store, queue_id, backlog.durable)
        copy.backlogs[role] = backlog
        copy.save()
        name = f"recovered-{self._roles.members.me.name}-{queue_id[:8]}"
        self.undeclared[queue_id] = QueueDefinition(
            LOST_AND_FOUND, name, DEFAULT_TYPE, backlog.durable
        )
        log.warning(
            "this node holds %d messages of %s that no queue or deletion accounts for; "
            "they go to %s",
            backlog.ready + backlog.out,
            origin,
            describe("queue", name, LOST_AND_FOUND),
        )

    def tick(self) -> None:
        roles = self._roles
        self.undeclared = {
            queue_id: definition
            for queue_id, definition in self.undeclared.items()
            if queue_id in roles.copies and queue_id not in roles.queues
        }
        if self.undeclared and roles.is_open and self._declaring.is_ready:
            self._declaring = self._broker.catalog.tidy(self._declare)

    def _declare(self) -> None:
        """Under the lock."""
        roles, me = self._roles, self._roles.members.me
        home = Placement(0, 0, me.disk, {me.disk: me.incarnation})
        for queue_id, definition in self.undeclared.items():
            vhost = self._broker.add_vhost(LOST_AND_FOUND)
            if queue_id in roles.copies and definition.name not in vhost.queues:
                vhost.add_queue(ClusterQueue(roles, vhost, definition, queue_id, home))


def _first_outside(backlog: Backlog, seen: Seen, count: int) -> list[int]:
    """The numbers of up to `count` of its messages that are not among those seen."""
    found: list[int] = []
    for page in backlog.pages.values():
        held, slots = held_slots(page), seen.slots_of(page.number)
        if int.from_bytes(held, "little") & ~int.from_bytes(slots, "little"):
            outside = (page.seq(slot) for slot in range(len(held)) if held[slot] > slots[slot])
            found += islice(outside, count - len(found))
    return found
