"""Make stored definitions fit together again after damage, such as a lost batch of the journal.

No intact message is given up: a backlog whose queue was lost becomes a queue in a virtual host of
its own, because nothing says whose messages they were.
"""

from typing import Any

from amqp_server.broker.auth.users import FULL_ACCESS
from amqp_server.broker.broker import Broker
from amqp_server.broker.definitions import LOST_AND_FOUND, QueueDefinition, QueueStorage
from amqp_server.broker.queues.types import DEFAULT_TYPE
from amqp_server.broker.restore import restore_steps
from amqp_server.broker.vhost import open_queue
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.browsing import ready_in_line
from amqp_server.persistence.invariants import check_owners
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.wire.errors import ChannelError

_BACKLOG_FIELDS = ("backlog", "outbox", "waiting")  # of a definition
_OF_A_CLUSTER = ("copy", "delayed")
_IN_A_VHOST = ("policy", "exchange", "queue", "binding")


def backlog_owners(store: Store) -> dict[int, str]:
    """What each backlog that a definition names belongs to."""
    return {id: owner for key, saved in store.definitions() for id, owner in _owned(key, saved)}


def check_definitions(store: Store) -> list[str]:
    """Describe each way in which the stored definitions and backlogs don't fit together.

    While a single node joins a cluster, a queue and its copy name the same backlogs.
    """
    claims: dict[bool, list[tuple[int, str]]] = {False: [], True: []}
    for key, saved in store.definitions():
        claims[key[0] in _OF_A_CLUSTER] += _owned(key, saved)
    problems = [each for some in claims.values() for each in check_owners(store, some)]
    owners = backlog_owners(store)
    return problems + [
        f"backlog {backlog.id} has {backlog.ready + backlog.out} messages, and no owner"
        for backlog in store.backlogs.values()
        if backlog.durable and backlog.ready + backlog.out and backlog.id not in owners
    ]


def _owned(key: list[Any], saved: Any) -> list[tuple[int, str]]:
    """A node of a cluster keeps copies and delayed messages; what they are of is in etcd."""
    if key[0] == "copy":
        return [(id, f"the copy of queue {key[1]}") for id in saved["backlogs"] if id is not None]
    if key[0] == "delayed":
        return [(saved, f"exchange '{key[2]}' in vhost '{key[1]}'")]
    ids = [saved.get(field) for field in _BACKLOG_FIELDS] if isinstance(saved, dict) else []
    return [(id, f"{key[0]} '{key[2]}' in vhost '{key[1]}'") for id in ids if id is not None]


def salvage(store: Store, now_ms: int) -> list[str]:
    """Change `store` so that a broker can start on it, and describe each change."""
    owners = backlog_owners(store)
    orphans = [backlog for backlog in store.backlogs.values() if backlog.id not in owners]
    changes = []
    for id in sorted(owners.keys() - store.backlogs.keys()):
        store.add_backlog(id, True)
        changes.append(f"gave {owners[id]} an empty backlog in place of the missing one")
    broker = Broker(store, now_ms)
    changes += _restore_what_fits(broker)
    for backlog in orphans:
        if backlog.ready:
            changes.append(_adopt(broker, backlog))
        else:
            store.drop_backlog(backlog)
    broker.scheduler.settle()  # a length limit may have made dead letters
    return changes


def forget_seen(store: Store) -> None:
    """In a cluster, a message that a copy has seen and lacks counts as settled, and others drop it.

    After a loss that no longer follows.
    """
    for key, saved in store.definitions():
        if key[0] == "copy":
            store.define(key, saved | {"seen": [[] for _ in saved["backlogs"]]})


def has_cluster_records(store: Store) -> bool:
    return any(key[0] in (*_OF_A_CLUSTER, "etcd") for key, _ in store.definitions())


def _restore_what_fits(broker: Broker) -> list[str]:
    changes = []
    for key, _, restore in restore_steps(broker):
        if key[0] in _IN_A_VHOST and key[1] not in broker.vhosts:
            broker.add_vhost(key[1])
            changes.append(f"made vhost '{key[1]}' again, with default settings")
        try:
            restore()
        except ChannelError as error:
            broker.store.undefine(key)
            changes.append(f"dropped the {_describe(key)}: {error}")
    return changes


def _describe(key: list[Any]) -> str:
    return " ".join([key[0], *(f"'{part}'" for part in key[2:] if isinstance(part, str))])


def _without_due_times(store: Store, old: Backlog) -> Backlog:
    """They may have been waiting for a delay or a retry, which a queue would take for an expiry."""
    new = store.open_backlog(True)
    for seq, _ in ready_in_line(old, 0):
        if (message := old.read(seq)) is not None:
            new.flag_redelivered(new.put(message, 0, True))
    store.drop_backlog(old)
    return new


def _adopt(broker: Broker, backlog: Backlog) -> str:
    vhost = broker.add_vhost(LOST_AND_FOUND)
    for user in broker.users.by_name.values():
        if "administrator" in user.tags:
            broker.users.set_permissions(user, vhost.name, FULL_ACCESS)
    name = f"recovered-{backlog.id}"
    if backlog.due_ms != NEVER:
        backlog = _without_due_times(broker.store, backlog)
    definition = QueueDefinition(vhost.name, name, DEFAULT_TYPE)
    queue = open_queue(vhost, definition, QueueStorage(None, backlog.id))
    vhost.add_queue(queue)
    return f"put {backlog.ready} messages, whose queue was lost, in {queue.describe()}"
