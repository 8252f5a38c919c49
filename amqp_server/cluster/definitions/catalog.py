"""Definitions in a cluster: changed by one node at a time, and answered once all have them.

1. A change is tried at once. If it changes nothing, as most declares don't, it needs no etcd.
2. Otherwise its `claim` stops it, and it runs again when this node holds the lock. By then
   the node has seen every earlier change, so the same code decides as on a single node.
3. What it defined is appended to the log. If that fails, those keys are put back as they were.
   If it deleted something, this node's confirms wait to see which, and are nacks after an undo.
   An undo also fails its open transactions.
4. Its answer waits until no node can route by older definitions.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import msgpack
import trio

from amqp_server.broker.catalog import Catalog
from amqp_server.broker.routing.receipts import ACCEPTED, FAILED
from amqp_server.cluster.etcd.client import EtcdError
from amqp_server.cluster.etcd.definition_log import Changes, new_token
from amqp_server.cluster.etcd.view import RETRY_S
from amqp_server.cluster.queues.delay_queue import delayed_key
from amqp_server.exchanges.registry import DELAYED
from amqp_server.runtime.future import Future
from amqp_server.wire.errors import AmqpError, ChannelError, ReplyCode, precondition_failed

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

_PATIENCE_MS = 7000  # besides the time that a node which has died keeps its lease
_LOCK_S = 5


class _NeedsLock(Exception):
    pass


class _Change:
    def __init__(self, action: Callable[[], object], deadline_ms: int, persists: bool) -> None:
        self.action = action
        self.deadline_ms = deadline_ms
        self.persists = persists
        self.future = Future()
        self.outcome = Future()  # of the action, to be passed on once it is safe


class ClusterCatalog(Catalog):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.broker.store, cluster.broker.scheduler)
        self.is_shared = True
        self.current_until_ms = 0
        self._cluster = cluster
        self._holds_lock = False
        self._waiting: list[_Change] = []
        self._under_way: list[_Change] = []
        self._unanswered: list[_Change] = []
        self._changes: Changes = {}  # made here, and not yet in the log
        self._is_raw = False  # they were not made to the broker
        self._token = b""
        self._is_wanted = trio.Event()

    # What the broker calls

    def change(self, action: Callable[[], object]) -> Future:
        try:
            result = action()
        except _NeedsLock:
            return self.change_under_lock(action)
        if not self._changes and self._cluster.freshness.is_everywhere(self._cluster.log.number):
            return self.synced(0, result)
        change = self._new_change(action, False)
        change.outcome.resolve(result)
        if self._changes:
            self._under_way.append(change)
        else:
            self._answer_when_everywhere(change)
        return change.future

    def change_under_lock(self, action: Callable[[], object], persists: bool = False) -> Future:
        self._waiting.append(self._new_change(action, persists))
        self._is_wanted.set()
        return self._waiting[-1].future

    def _new_change(self, action: Callable[[], object], persists: bool) -> _Change:
        patience_ms = _PATIENCE_MS + 1000 * self._cluster.members.longest_lease_s
        self._unanswered.append(_Change(action, self.scheduler.now_ms + patience_ms, persists))
        return self._unanswered[-1]

    def tidy(self, action: Callable[[], object]) -> Future:
        return self.change_under_lock(action, True).returning(None)

    def claim(self) -> None:
        if not (self._holds_lock or self.is_following):
            raise _NeedsLock

    def define(self, key: list[object], value: object, durable: bool = True) -> None:
        if key[0] == "exchange" and isinstance(value, dict):
            if value["waiting"] is not None and durable:
                self.store.define(delayed_key(*key[1:]), value["waiting"])
            value = value | {"waiting": None}
            if self._holds_lock and durable and value["type"] == DELAYED:
                vhost = self._cluster.broker.vhosts[str(key[1])]
                self._cluster.roles.add_delays(vhost, str(key[2]))
        elif key[0] == "client":
            me = self._cluster.members.me
            value = {"holder": value, "disk": me.disk, "incarnation": me.incarnation}
        if self._holds_lock:
            self._record(msgpack.packb(key), msgpack.packb(value))

    def undefine(self, key: list[object], durable: bool = True) -> None:
        if key[0] == "exchange":
            self.store.undefine(delayed_key(*key[1:]))
            if self._holds_lock:
                self._cluster.roles.delete_delays(str(key[1]), str(key[2]))
        if self._holds_lock:
            self._record(msgpack.packb(key), None)

    def _record(self, key: bytes, value: bytes | None) -> None:
        if key in self._changes or self._cluster.log.values.get(key) != value:
            self._changes[key] = value

    def add_raw(self, values: dict[bytes, bytes]) -> None:
        """Under the lock: add definitions that this node too will learn from the log."""
        self._changes.update(values)
        self._is_raw = True

    # The log

    def on_log_changed(self) -> None:
        changed: set[bytes] = set()
        for token, keys in self._cluster.log.advance():
            changed |= keys
            if self._changes and token == self._token:
                self._on_committed(keys | self._changes.keys())
            else:
                self._give_up(keys)
        self._cluster.backup.note_definitions(changed)

    def _on_committed(self, keys: set[bytes]) -> None:
        self._changes = {}
        self._decide(ACCEPTED)
        if self._is_raw:
            self._follow(keys)
        else:
            self._cluster.roles.on_definitions(keys)
        self._answer_under_way()

    def _decide(self, outcome: int) -> None:
        undecided, self.undecided = self.undecided, None
        if undecided is not None:
            undecided.resolve(outcome)

    def _answer_under_way(self) -> None:
        under_way, self._under_way, self._is_raw = self._under_way, [], False
        for change in under_way:
            self._answer_when_everywhere(change)

    def _answer_when_everywhere(self, change: _Change) -> None:
        everywhere = self._cluster.freshness.when_everywhere(self._cluster.log.number)
        everywhere.when_ready(partial(change.future.follow, lambda: change.outcome))

    def _give_up(self, other_keys: set[bytes]) -> None:
        """Follow someone else's change, if any, and undo ours, which can't be made any more."""
        if self.undecided is not None or (other_keys and not self.is_current()):
            self._fail_transactions()
        keys, self._changes = other_keys | self._changes.keys(), {}
        under_way, self._under_way, self._is_raw = self._under_way, [], False
        self._follow(keys)
        self._decide(FAILED)
        for change in under_way:
            if change.persists:
                self._waiting.append(change)
                self._is_wanted.set()
            else:
                change.future.fail(self._unavailable())

    def _fail_transactions(self) -> None:
        """Their publishes are routed already, perhaps by definitions that were not in force."""
        error = precondition_failed("the transaction may have been routed by outdated definitions")
        for connection in self._cluster.node.connections():
            for channel in connection.open_channels():
                channel.fail_uncommitted(error)

    def follow(self, keys: set[bytes], values: dict[bytes, bytes]) -> None:
        self.is_following = True
        self._cluster.follower.follow(keys, values)
        self.is_following = False

    def _follow(self, keys: set[bytes]) -> None:
        bereft = self._cluster.cleanup.sessions_that_lose(keys)
        self.follow(keys, self._cluster.log.values)
        self._cluster.roles.on_definitions(keys)
        for session in bereft:
            session.evict("this node was taken for dead, and what the connection held is gone")

    def _unavailable(self) -> ChannelError:
        cause = self._cluster.members.trouble or "etcd or another node did not answer in time"
        detail = f"definitions can't be changed now, and this may or may not have been: {cause}"
        return ChannelError(ReplyCode.RESOURCE_ERROR, detail)

    def tick(self) -> None:
        for change in self._unanswered:
            if change.deadline_ms <= self.scheduler.now_ms:
                change.future.fail(self._unavailable())
        self._unanswered = [each for each in self._unanswered if not each.future.is_ready]
        self._waiting = [it for it in self._waiting if it.persists or not it.future.is_ready]

    def is_idle(self) -> bool:
        return not (self._waiting or self._under_way)

    # The lock

    async def run(self) -> None:
        while True:
            while not self._waiting:
                self._is_wanted = trio.Event()
                await self._is_wanted.wait()
            has_unlocked = False
            with suppress(EtcdError):
                has_unlocked = await self._take_turn()
            if not has_unlocked:
                if self.undecided is not None:  # confirms can't wait for etcd to come back
                    self._cluster.node.now(partial(self._give_up, set()))
                await self._unlock()

    def _lock_key(self) -> str:
        return f"locks/{self._cluster.disk}"

    async def _take_turn(self) -> bool:
        """Say whether a commit has given the lock back."""
        cluster, etcd = self._cluster, self._cluster.etcd
        lock = etcd.put(self._lock_key(), b"", cluster.members.lease)
        _, revision = await etcd.transact([cluster.members.is_me()], lock)
        locks = cluster.view.folder("locks")
        with trio.move_on_after(_LOCK_S):
            await cluster.view.reach(revision)
            while any(entry.revision < revision for entry in locks.values()):
                await cluster.view.changed()
        if min((entry.revision for entry in locks.values()), default=0) != revision:
            return False
        cluster.node.now(self._run_waiting)
        if not self._changes:
            return False
        self._token = new_token()
        holds, unlock = [etcd.is_at(self._lock_key(), revision)], etcd.delete(self._lock_key())
        committed = await cluster.log.commit(self._token, dict(self._changes), holds, unlock)
        if committed:
            cluster.node.now(partial(self._decide, ACCEPTED))
        await cluster.view.reach(committed)
        return committed > 0

    def _run_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._holds_lock, self.undecided = True, Future()
        for change in waiting:
            change.outcome = Future()
            try:
                change.outcome.resolve(change.action())
            except AmqpError as error:
                change.outcome.fail(error)
        self._holds_lock = False
        self._under_way = waiting
        if None not in self._changes.values():
            self._decide(ACCEPTED)
        if not self._changes:
            self._answer_under_way()

    async def _unlock(self) -> None:
        """That also stops a commit whose fate is unknown, so the log then shows what it was."""
        cluster, etcd = self._cluster, self._cluster.etcd
        unlock = etcd.delete(self._lock_key())
        event = etcd.put("unlocked/last", b"")  # so that there is always a change to wait for
        while True:
            try:
                _, revision = await etcd.transact([], unlock, event)
                break
            except EtcdError:
                await trio.sleep(RETRY_S)
        await cluster.view.reach(revision)
        if self._changes:
            cluster.node.now(partial(self._give_up, set()))
