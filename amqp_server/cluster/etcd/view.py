"""All of the cluster's keys in etcd, kept up to date by one watch.

id/                  of the cluster
secret/              a slow hash of the secret that the running nodes share
members/DISK         each node that has joined; see `membership` for its incarnation
forgotten/DISK       each node that has been removed for good
stamps/DISK          see `stamps`
offers/DISK          see `offer_notices`
live/DISK            leased: the same as in members, while the node runs
applied/DISK         leased: how far its definitions are, for peers that it has no link to
locks/DISK           leased: the oldest may change definitions
unlocked/last        changes when a lock is given up unused
definitions/N[/I]    see `definition_log`
placements/QUEUE_ID  absent until it differs from the one in the queue's definition
base/                absent until a rebuild; see `etcd`
rebuild/, reports/   only during a rebuild; see `rebuild`

Whenever the watch breaks, etcd may have been replaced. Nothing is written to it, and nothing in it
is believed, until it has shown that it continues what this node has seen.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from amqp_server.cluster.etcd.client import QUICK_S, Entry, Etcd, EtcdError

log = logging.getLogger(__name__)

Folders = dict[str, dict[str, Entry]]

RETRY_S = 0.25
BASE_KEY = "base/"
REBUILD_KEY = "rebuild/wanted"
_SILENCE_S = 1


def _in_folders(entries: dict[str, Entry]) -> Folders:
    folders: Folders = {}
    for key, entry in entries.items():
        name, _, rest = key.partition("/")
        folders.setdefault(name, {})[rest] = entry
    return folders


class EtcdView:
    def __init__(self, etcd: Etcd) -> None:
        self.revision = 0
        self.trouble: str | None = None  # why it is not being kept up to date
        self.on_change: Callable[[list[str]], None] = lambda keys: None
        # Says whether to believe what has been read. If not, it returns when to read again.
        self.vet: Callable[[Folders], Awaitable[bool]] | None = None
        self._etcd = etcd
        self._folders: Folders = {}
        self._witness: tuple[str, Entry] | None = None  # a late write, which a restore would undo
        self._changed = trio.Event()
        self._watching = trio.CancelScope()
        etcd.on_failure = self._restart

    def folder(self, name: str) -> dict[str, Entry]:
        return self._folders.setdefault(name, {})

    async def load(self) -> None:
        self._etcd.distrust()
        entries, revision = await self._read()
        while self.vet is not None and not await self.vet(_in_folders(entries)):
            entries, revision = await self._read()
        old = [f"{name}/{key}" for name, folder in self._folders.items() for key in folder]
        changes: dict[str, Entry | None] = {key: None for key in old if key not in entries}
        self._apply(changes | entries, revision)
        self._etcd.trust()

    async def _read(self) -> tuple[dict[str, Entry], int]:
        """The first request is a small one, so that a silent endpoint is soon left behind."""
        etcd, self._witness = self._etcd, None
        base, _ = await etcd.get(BASE_KEY)
        while True:
            etcd.base = 0 if base is None else int(base.value)
            entries, revision = await etcd.read("")
            base = entries.get(BASE_KEY)
            if etcd.base == (0 if base is None else int(base.value)):
                return entries, revision

    def _apply(self, changes: dict[str, Entry | None], revision: int) -> None:
        for key, entry in changes.items():
            name, _, rest = key.partition("/")
            if entry is None:
                self.folder(name).pop(rest, None)
                continue
            self.folder(name)[rest] = entry
            is_latest = not self._witness or entry.revision > self._witness[1].revision
            if is_latest and not entry.lease:
                self._witness = key, entry
        self.revision = self._etcd.known_revision = revision
        self.on_change(list(changes))
        self._changed.set()
        self._changed = trio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def reach(self, revision: int) -> None:
        """Wait for a revision at which one of the cluster's keys changed."""
        while self.revision < revision:
            await self.changed()

    def _restart(self, cause: str) -> None:
        """A request has failed, and the watch may be on the same endpoint."""
        self._etcd.distrust()
        self._watching.cancel()
        if self.trouble is None and self.revision:
            log.warning("starting a new watch of etcd's keys: %s", cause)
        self.trouble = cause

    async def run(self) -> None:
        while True:
            with suppress(EtcdError):
                if not await self._is_unchanged():
                    await self.load()
                await self._follow()
            self._etcd.distrust()
            await trio.sleep(RETRY_S)

    async def _is_unchanged(self) -> bool:
        """Whether etcd still has the last write that was seen, which spares reading it all."""
        if self._witness is None:
            return False
        key, entry = self._witness
        found, revision = await self._etcd.get(key)
        return found == entry and revision >= self.revision

    async def _follow(self) -> None:
        with trio.CancelScope() as self._watching:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch)
                nursery.start_soon(self._notice_silence)

    async def _watch(self) -> None:
        with suppress(EtcdError), trio.move_on_after(QUICK_S) as starting:
            async with self._etcd.watch(self.revision + 1) as lines:
                async for line in lines:
                    starting.deadline = float("inf")
                    if not self._take_in(self._etcd.read_events(line)):
                        self._witness = None
                        break
        if starting.cancelled_caught:
            self._etcd.abandon_endpoint("the watch did not start in time")
        self._watching.cancel()

    def _take_in(self, events: list[tuple[str, Entry, bool]] | None) -> bool:
        """False if everything must be read again."""
        if events is None or any(key in (REBUILD_KEY, BASE_KEY) for key, _, _ in events):
            return False
        self.trouble = None
        self._etcd.trust()
        if events:
            changes = {key: None if gone else entry for key, entry, gone in events}
            self._apply(changes, events[-1][1].revision)
        return True

    async def _notice_silence(self) -> None:
        """A watch that has gone dead looks like one with nothing to say, so other requests tell.

        They show when etcd has moved on, but it may have other users, whose keys aren't watched.
        """
        etcd, checked_revision = self._etcd, self.revision
        with suppress(EtcdError):
            while True:
                revision, heard_revision = self.revision, etcd.heard_revision
                await trio.sleep(_SILENCE_S)
                if revision != self.revision or heard_revision in (revision, checked_revision):
                    continue
                if not await etcd.differs_from(revision, sum(map(len, self._folders.values()))):
                    checked_revision = heard_revision
                    continue
                with trio.move_on_after(_SILENCE_S):
                    await self.reach(revision + 1)
                    continue
                raise etcd.abandon_endpoint("the watch has fallen silent")
        self._watching.cancel()
