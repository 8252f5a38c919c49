"""Where a single node keeps definitions, and what "safe" means there. A cluster has its own.

On one node a change is made at once. Its answer waits for the journal only if it has stored
something, or relies on something that is not synced yet.

A long change, such as deleting an exchange with very many bindings, is *spread* over turns. It
*reserves* the names that it is busy with. A change that needs one of those is *postponed*: it runs
again from its start once the name is free. All other changes go ahead.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, Final

from mypy_extensions import mypyc_attr

from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Callback, Scheduler

_NAMES_PER_GROUP: Final = 4096


class Postponed(Exception):
    """A change can't be made before `until` is ready. It has changed nothing."""

    def __init__(self, until: Future) -> None:
        super().__init__()
        self.until = until


class _NeedsOpenBatch(Exception):
    """A change is long and durable, so it must begin again as an atomic chore."""


class _Unfinished(Future):
    """Of a change that has yet to be made, wholly or in part."""


class _Attempt:
    """One call of a change's action."""

    def __init__(self, is_atomic: bool) -> None:
        self.is_atomic = is_atomic
        self.needs_sync = False
        self.result: object = None
        self.rest: list[Steps] = []  # what it has spread


class _UnsyncedNames:
    """The durable things that have come or gone, until the journal has that."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._groups: deque[tuple[int, set[int]]] = deque()  # a position, and tokens safe there

    def add(self, token: int) -> None:
        position, groups = self._store.definitions_position, self._groups
        self._forget_synced()
        if position > self._store.journal.synced:
            if not groups or groups[-1][0] != position or len(groups[-1][1]) >= _NAMES_PER_GROUP:
                groups.append((position, set()))
            groups[-1][1].add(token)

    def has(self, token: int) -> bool:
        self._forget_synced()
        synced = self._store.journal.synced
        return any(at > synced and token in tokens for at, tokens in self._groups)

    def _forget_synced(self) -> None:
        """One group at a time, since freeing those of a whole import would take long."""
        if self._groups and self._groups[0][0] <= self._store.journal.synced:
            self._groups.popleft()


def _token(kind: str, vhost: str, name: str) -> int:
    """Two names with one token would at worst wait for each other."""
    return hash((kind, vhost, name))


def run_through(steps: Steps) -> Any:
    """Take all the steps in one piece, and return their result. They must wait for nothing."""
    try:
        while True:
            awaited = next(steps)
            assert awaited is None or awaited.is_ready
    except StopIteration as end:
        return end.value


@mypyc_attr(allow_interpreted_subclasses=True)
class Catalog:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self.store = store
        self.scheduler = scheduler
        self.is_shared = False  # with other nodes
        self.is_following = False  # repeating another node's change, whose effects are all in it
        self.current_until_ms = NEVER
        self.undecided: Future | None = None  # a deletion made here; `FAILED` if it is undone
        self.last_import = resolved()  # ready once it has ended
        self._attempt: _Attempt | None = None
        self._reserved: dict[int, Future] = {}  # by token
        self._unsynced = _UnsyncedNames(store)

    # Making a change

    def change(self, action: Callable[[], object]) -> Future:
        """The result of `action`, once the definitions that it changed or relied on are safe.

        It must call `claim` and `rely_on` before it changes anything, and may be run again from
        its start if they raise. Its errors are raised here or are the future's.
        """
        attempt = _Attempt(False)
        try:
            self._call(action, attempt)
        except Postponed as postponed:
            return self._in_chore(self._retrying(action, postponed.until), is_atomic=False)
        except _NeedsOpenBatch:
            return self._in_chore(self._in_open_batch(action), is_atomic=True)
        if attempt.rest:
            return self._in_chore(self._finishing(attempt), is_atomic=False)
        return self._when_safe(attempt)

    def tidy(self, action: Callable[[], object]) -> Future:
        """A change that no client asked for. It is made sooner or later, also after an error."""
        return self.change(action).returning(None)

    def _call(self, action: Callable[[], object], attempt: _Attempt) -> None:
        outer, self._attempt = self._attempt, attempt
        try:
            attempt.result = action()
        finally:
            self._attempt = outer

    def _when_safe(self, attempt: _Attempt) -> Future:
        position = self.store.definitions_position if attempt.needs_sync else 0
        return self.synced(position, attempt.result)

    def _in_chore(self, steps: Steps, is_atomic: bool) -> Future:
        """The steps return the future of the change."""
        unfinished = _Unfinished()
        ended = self.scheduler.chores.run(steps, is_atomic, waits_for_disk=False)
        ended.when_ready(lambda: unfinished.follow(ended.result))
        return unfinished

    def _retrying(self, action: Callable[[], object], until: Future) -> Steps:
        yield until
        return self.change(action)

    def _in_open_batch(self, action: Callable[[], object]) -> Steps:
        attempt = _Attempt(True)
        attempt.needs_sync = True
        try:
            self._call(action, attempt)
        except Postponed as postponed:
            return self._in_chore(self._retrying(action, postponed.until), is_atomic=False)
        return (yield from self._finishing(attempt))

    def _finishing(self, attempt: _Attempt) -> Steps:
        for steps in attempt.rest:
            yield from steps
        return self._when_safe(attempt)

    # Within a change

    def is_current(self) -> bool:
        """Whether no change can have been answered that this node hasn't seen."""
        return self.scheduler.now_ms < self.current_until_ms

    def claim(self) -> None:
        """A change is about to be made. In a cluster, it must wait for the lock."""

    def rely_on(self, kind: str, vhost: str, name: str = "") -> None:
        """The outcome depends on whether this queue, exchange or virtual host exists."""
        token = _token(kind, vhost, name)
        until = self._reserved.get(token)
        if until is not None:
            raise Postponed(until)
        if self._unsynced.has(token) or self._unsynced.has(_token("vhost", vhost, "")):
            self.rely_on_all()

    def rely_on_all(self) -> None:
        """The answer must wait until all definitions are synced."""
        if self._attempt is not None:
            self._attempt.needs_sync = True

    def require_no_import(self) -> None:
        """For a change that would upset the plan of an import."""
        if not self.last_import.is_ready:
            raise Postponed(self.last_import)

    def may_spread(self) -> bool:
        """Whether this is within a change that can be postponed, or go on in later turns."""
        return self._attempt is not None

    def spread(self, steps: Steps, is_durable: bool) -> None:
        """Take the first step now, and the others before the change is answered.

        A crash keeps all or none of durable steps. For those this may raise as `claim` does.
        """
        attempt = self._attempt
        if attempt is None:
            run_through(steps)
        elif is_durable and not attempt.is_atomic:
            raise _NeedsOpenBatch
        else:
            next(steps, None)
            attempt.rest.append(steps)

    def reserve(self, kind: str, vhost: str, name: str, until: Future) -> int:
        """Postpone the changes that rely on it. `release` the result before `until` is ready."""
        token = _token(kind, vhost, name)
        self._reserved[token] = until
        return token

    def release(self, token: int, until: Future) -> None:
        """Unless another has reserved the name since."""
        if self._reserved.get(token) is until:
            del self._reserved[token]

    def define(self, key: list[object], value: object, durable: bool = True) -> None:
        if durable:
            self.store.define(key, value)
            self.rely_on_all()  # also if another has just stored the same

    def undefine(self, key: list[object], durable: bool = True) -> None:
        if durable:
            self.store.undefine(key)
            self.rely_on_all()

    def note_stored(self, kind: str, vhost: str, name: str = "") -> None:
        """That a durable thing has come or gone is recorded. Whoever relies on it must wait."""
        self._unsynced.add(_token(kind, vhost, name))
        self.rely_on_all()

    # Syncs

    def synced(self, position: int, value: object = None) -> Future:
        if position <= self.store.journal.synced:
            return resolved(value)
        future = Future()
        future.value = value
        self.scheduler.after_sync(position, Callback(lambda: future.resolve(value)))
        return future

    def may_share_sync(self, change: Future) -> bool:
        """Whether a change's future has its value already, and the next change may follow it."""
        is_made = not (self.is_shared or isinstance(change, _Unfinished))
        return is_made and not self.store.journal.is_congested()

    def all_synced(self, value: object = None) -> Future:
        return self.synced(self.store.journal.position(), value)
