"""What one node knew of etcd's keys, and how to make one state of several. Pure functions.

Usually one node's state includes all the others, and is simply taken. But a node that stopped
before an etcd was restored can't tell that it was, and may have gone on from there. Then there are
two histories, and the merge keeps every queue of both. Where they define one name in two ways, it
takes the way that keeps messages more safely.

A node that lacks some of the definitions is *outdated*. It may have gone on without a binding or a
dead-letter exchange, and dropped messages that those would have kept. So what it has settled must
not count against other copies.
"""

from functools import reduce
from typing import Any, NamedTuple

import msgpack

from amqp_server.broker.arguments import LIMITS
from amqp_server.broker.definitions import QueueDefinition
from amqp_server.broker.queues.types import QUEUE_TYPES
from amqp_server.cluster.etcd.client import Entry
from amqp_server.cluster.etcd.definition_log import includes, version_of
from amqp_server.cluster.placement import Placement, copy_rule
from amqp_server.exchanges.registry import DELAYED

QUEUE_KINDS = ("queue", "delays")  # the definitions that have an id and a placement
_IN_A_VHOST = ("policy", "exchange", "queue", "delays", "binding", "client")
# In a merge of two histories, one's deletion of these stands. The rest may hold messages.
_DELETABLE = ("user", "policy", "binding", "client")
_BUILT_IN = "amq."


class ClusterState(NamedTuple):
    number: int  # of the last change to the definitions
    definitions: dict[bytes, bytes]
    depths: dict[bytes, int]  # for each, how many changes had been made when it was learned
    is_whole: bool  # no repair has taken definitions out
    keys: dict[str, Entry]  # under members/, forgotten/ and placements/

    def folder(self, name: str) -> dict[str, Entry]:
        named = ((key.partition("/"), entry) for key, entry in self.keys.items())
        return {rest: entry for (folder, _, rest), entry in named if folder == name}

    @staticmethod
    def unpack(packed: bytes) -> "ClusterState":
        state = ClusterState(*msgpack.unpackb(packed))
        return state._replace(keys={key: Entry(*entry) for key, entry in state.keys.items()})


def merged_key(queue_id: str) -> bytes:
    """The definition that names the queue into which that one has been merged."""
    packed: bytes = msgpack.packb(["merged", queue_id])
    return packed


def outdated_key(disk: str) -> bytes:
    """The definition that changes whenever a rebuild finds that node outdated."""
    packed: bytes = msgpack.packb(["outdated", disk])
    return packed


def heir_of(queue_id: str, definitions: dict[bytes, bytes]) -> str:
    """The id of the queue into which that one has been merged, or else its own."""
    while merged_key(queue_id) in definitions:
        queue_id = msgpack.unpackb(definitions[merged_key(queue_id)])
    return queue_id


def queue_keys(definitions: dict[bytes, bytes]) -> dict[str, bytes]:
    """The key of each queue's definition, by its id."""
    keys = [key for key in definitions if msgpack.unpackb(key)[0] in QUEUE_KINDS]
    return {msgpack.unpackb(definitions[key])["id"]: key for key in keys}


def homes_of(definitions: dict[bytes, bytes]) -> dict[str, Placement]:
    """The first placement of each queue, by its id."""
    packed = [each for key, each in definitions.items() if msgpack.unpackb(key)[0] in QUEUE_KINDS]
    return {queue["id"]: Placement(*queue["home"]) for queue in map(msgpack.unpackb, packed)}


def placement_in(entry: Entry) -> Placement:
    return Placement(entry.revision, *msgpack.unpackb(entry.value))


def is_continued_by(before: ClusterState, now: ClusterState) -> bool:
    """Whether `now` can have come after `before`. If not, etcd has lost something."""
    if not includes(version_of(now.definitions), version_of(before.definitions)):
        return False
    queues = homes_of(now.definitions)
    for key, old in before.keys.items():
        folder, _, name = key.partition("/")
        new = now.keys.get(key)
        if new is None:
            is_deleted_member = folder == "members" and f"forgotten/{name}" in now.keys
            if not (is_deleted_member or (folder == "placements" and name not in queues)):
                return False
        elif new.revision <= old.revision and new[:2] != old[:2]:
            return False
    return True


def merge(states: list[ClusterState]) -> tuple[dict[bytes, bytes], dict[str, Placement]]:
    """The definitions, and each queue's placement."""
    longest_first = sorted(states, key=lambda state: (state.is_whole, _depth(state)), reverse=True)
    merged = reduce(_merge_pair, longest_first)
    has_forked = merged is not longest_first[0]
    definitions = _without_loose_ends(merged.definitions) if has_forked else merged.definitions
    known = [
        homes_of(state.definitions)
        | {id: placement_in(entry) for id, entry in state.folder("placements").items()}
        for state in states
    ]
    placements = {
        id: choose_placement([each[id] for each in known if id in each], has_forked)
        for id in homes_of(definitions)
    }
    return definitions, placements


def mark_outdated(
    states: dict[str, ClusterState],
    definitions: dict[bytes, bytes],
    placements: dict[str, Placement],
    token: bytes,
) -> tuple[dict[bytes, bytes], dict[str, Placement]]:
    """Amend the merge of these states, by disk. An outdated leader must take its role anew."""
    version = version_of(definitions)
    outdated = {d for d, it in states.items() if not includes(version_of(it.definitions), version)}
    return definitions | {outdated_key(disk): msgpack.packb(token) for disk in outdated}, {
        id: each._replace(epoch=each.epoch + 1) if each.leader in outdated else each
        for id, each in placements.items()
    }


def choose_placement(placements: list[Placement], has_forked: bool) -> Placement:
    """Whichever is chosen, the other copies then offer its leader what that lacks.

    Where nodes disagree on the leader, a new epoch makes each of them take its role anew.
    """
    best = max(placements, key=lambda each: (each.epoch, each.revision))
    is_agreed = all((each.epoch, each.leader) == (best.epoch, best.leader) for each in placements)
    return best if is_agreed and not has_forked else best._replace(epoch=best.epoch + 1)


def _depth(state: ClusterState) -> int:
    return sum(version_of(state.definitions).values())


def _merge_pair(first: ClusterState, second: ClusterState) -> ClusterState:
    """Of two definitions the safer stands, then one made since they parted, then the first's."""
    one, other = version_of(first.definitions), version_of(second.definitions)
    if first.is_whole and includes(one, other):
        return first
    common_depth = sum(min(count, other.get(author, 0)) for author, count in one.items())
    definitions, depths = {}, {}
    for key in first.definitions | second.definitions:
        holders = [state for state in (first, second) if key in state.definitions]
        changers = [state for state in holders if state.depths[key] > common_depth]
        kind = msgpack.unpackb(key)[0]
        is_deleted = any(state.is_whole and state not in holders for state in (first, second))
        if is_deleted and not changers and kind in _DELETABLE:
            continue
        winner, *losers = [*changers, *[state for state in holders if state not in changers]]
        if losers and _safety(key, losers[0]) > _safety(key, winner):
            winner, losers = losers[0], [winner]
        if losers and kind in QUEUE_KINDS:
            kept, lost = (msgpack.unpackb(each.definitions[key]) for each in (winner, losers[0]))
            if kept["id"] != lost["id"]:
                definitions[merged_key(lost["id"])] = msgpack.packb(kept["id"])
                depths[merged_key(lost["id"])] = 0
        definitions[key], depths[key] = winner.definitions[key], winner.depths[key]
    for queue_id in homes_of(definitions):  # one that lost an earlier merge may have won this one
        definitions.pop(merged_key(queue_id), None)
    for author in one | other:
        definitions[author] = msgpack.packb(max(one.get(author, 0), other.get(author, 0)))
    return first._replace(definitions=definitions, depths=depths)


def _safety(key: bytes, state: ClusterState) -> tuple[int, ...]:
    """Higher for a definition under which messages are less likely to go."""
    kind, *names = msgpack.unpackb(key)
    stored = msgpack.unpackb(state.definitions[key])
    if kind == "exchange":
        return stored["durable"], stored["type"] == DELAYED, not stored["auto_delete"]
    if kind != "queue":
        return ()
    queue = QueueDefinition.decode(names[0], names[1], stored)
    arguments = queue.arguments.values
    return (
        queue.durable,
        stored["owner"] is None,
        copy_rule(QUEUE_TYPES[queue.type].is_replicated, arguments, {}).copies,
        not queue.auto_delete,
        -len(LIMITS.intersection(arguments)),
    )


def _without_loose_ends(definitions: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """A state that a repair has cut may lack what its other definitions refer to."""

    def exists(kind: str, *names: str) -> bool:
        is_built_in = kind == "exchange" and names[1].startswith(_BUILT_IN)
        return is_built_in or msgpack.packb([kind, *names]) in definitions

    def has_ends(key: list[Any]) -> bool:
        if key[0] in _IN_A_VHOST and not exists("vhost", key[1]):
            return False
        if key[0] == "delays":
            return exists("exchange", key[1], key[2])
        if key[0] == "binding":
            return exists("exchange", key[1], key[2]) and exists(key[3], key[1], key[4])
        return True

    return {key: value for key, value in definitions.items() if has_ends(msgpack.unpackb(key))}
