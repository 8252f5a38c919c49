"""Keep in this node's directory all that it would take to rebuild etcd's keys.

    ["etcd", "definition", KEY]   its value, and how many changes had been made when it was learned
    ["etcd", "key", KEY]          the value and revision of a member, a forgotten one or a placement
    ["etcd", "log", ""]           the number of the last change, and a digest of the definitions

Each is recorded in the turn in which the node learns it. The journal keeps its order, so whatever
the node has confirmed, it has also stored the definitions and the placement that it went by.
"""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from amqp_server.cluster.etcd.client import Entry
from amqp_server.cluster.etcd.cluster_state import ClusterState
from amqp_server.cluster.etcd.definition_log import DefinitionLog, version_of
from amqp_server.cluster.etcd.view import EtcdView
from amqp_server.persistence.store import Store

KIND = "etcd"
FOLDERS = ("members", "forgotten", "placements")
_LOG_KEY: list[object] = [KIND, "log", ""]


def _hash(key: bytes, value: bytes) -> int:
    return xxh3_64_intdigest(key + value)


class EtcdBackup:
    def __init__(self, store: Store, view: EtcdView, log: DefinitionLog) -> None:
        self.is_closed = False  # the directory is becoming a single node's again
        self._store = store
        self._view = view
        self._log = log
        self._digest = 0
        self._version: dict[bytes, int] = {}

    def read(self) -> ClusterState:
        definitions, depths, keys, digest = {}, {}, {}, 0
        for key, saved in self._store.definitions():
            if key[:2] == [KIND, "definition"]:
                definitions[key[2]], depths[key[2]] = saved
                digest ^= _hash(key[2], saved[0])
            elif key[:2] == [KIND, "key"]:
                keys[key[2]] = Entry(*saved)
        number, saved_digest = self._store.definition(_LOG_KEY) or (0, None)
        self._digest = digest
        return ClusterState(number, definitions, depths, digest == saved_digest, keys)

    def note_everything(self, before: ClusterState) -> None:
        """At a start, with what `read` has just given."""
        in_view = [f"{name}/{key}" for name in FOLDERS for key in self._view.folder(name)]
        self.note_keys([*before.keys, *in_view])
        self.note_definitions(before.definitions.keys() | self._log.values.keys())

    def note_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            folder, _, name = key.partition("/")
            if folder not in FOLDERS or self.is_closed:
                continue
            entry = self._view.folder(folder).get(name)
            if entry is None:
                self._store.undefine([KIND, "key", key])
            else:
                self._store.define([KIND, "key", key], [entry.value, entry.revision])

    def note_definitions(self, keys: set[bytes]) -> None:
        if self.is_closed:
            return
        store, values = self._store, self._log.values
        self._version |= version_of({key: values[key] for key in keys if key in values})
        depth = sum(self._version.values())
        for key in keys:
            saved, value = store.definition([KIND, "definition", key]), values.get(key)
            if saved is not None:
                if saved[0] == value:
                    continue
                self._digest ^= _hash(key, saved[0])
            if value is None:
                store.undefine([KIND, "definition", key])
            else:
                store.define([KIND, "definition", key], [value, depth])
                self._digest ^= _hash(key, value)
        store.define(_LOG_KEY, [self._log.number, self._digest])
