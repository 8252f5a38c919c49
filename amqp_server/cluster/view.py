"""All of the cluster's keys in etcd, kept up to date by one watch.

id/                  of the cluster
secret/              a slow hash of the secret that the running nodes share
members/DISK         each node that has joined; its revision is the incarnation
stamps/DISK          see `stamps`
live/DISK            leased: the same while the node runs
applied/DISK         leased: how far its definitions are, for peers that it has no link to
locks/DISK           leased: the oldest may change definitions
unlocked/last        changes when a lock is given up unused
definitions/N[/I]    see `definition_log`
placements/QUEUE_ID  absent until it differs from the one in the queue's definition
"""

from collections.abc import Callable
from contextlib import suppress

import trio

from amqp_server.cluster.etcd import Entry, Etcd, EtcdError

RETRY_S = 0.25


class View:
    def __init__(self, etcd: Etcd) -> None:
        self.revision = 0
        self.on_change: Callable[[list[str]], None] = lambda keys: None
        self._etcd = etcd
        self._folders: dict[str, dict[str, Entry]] = {}
        self._changed = trio.Event()
        self._watching = trio.CancelScope()
        etcd.on_failure = self.restart

    def folder(self, name: str) -> dict[str, Entry]:
        return self._folders.setdefault(name, {})

    async def load(self) -> None:
        entries, revision = await self._etcd.read_all()
        old = [f"{name}/{key}" for name, folder in self._folders.items() for key in folder]
        changes: dict[str, Entry | None] = {key: None for key in old if key not in entries}
        self._apply(changes | entries, revision)

    def _apply(self, changes: dict[str, Entry | None], revision: int) -> None:
        for key, entry in changes.items():
            name, _, rest = key.partition("/")
            if entry is None:
                self.folder(name).pop(rest, None)
            else:
                self.folder(name)[rest] = entry
        self.revision = revision
        self.on_change(list(changes))
        self._changed.set()
        self._changed = trio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def reach(self, revision: int) -> None:
        """Wait for a revision at which one of the cluster's keys changed."""
        while self.revision < revision:
            await self.changed()

    def restart(self) -> None:
        """A watch can't tell silence from a lost connection, but other requests can."""
        self._watching.cancel()

    async def run(self) -> None:
        while True:
            with trio.CancelScope() as self._watching, suppress(EtcdError):
                await self._watch()
                await self.load()
            await trio.sleep(RETRY_S)

    async def _watch(self) -> None:
        async with self._etcd.watch(self.revision + 1) as lines:
            async for line in lines:
                events = self._etcd.read_events(line)
                if events is None:
                    return
                if events:
                    changes = {key: None if gone else entry for key, entry, gone in events}
                    self._apply(changes, events[-1][1].revision)
