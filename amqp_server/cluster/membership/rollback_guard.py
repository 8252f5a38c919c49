"""Notice a data directory that has lost some of what this node had synced.

Its *stamp* is a number that goes up at each start and stop, and every few seconds of writing:
first in a file, and then in etcd, with the journal's position. So a directory that is behind etcd
has been put back to an earlier state. A backup has no stamp, and a repair that loses messages
deletes it. A copy from the last seconds before a crash can't be noticed. It may then lead, and
gets what it lacks from the other copies; see `seen`.
"""

import logging
from contextlib import suppress

import msgpack
import trio

from amqp_server.cluster.etcd.client import Etcd, EtcdError
from amqp_server.cluster.etcd.view import EtcdView
from amqp_server.cluster.membership.members import Membership
from amqp_server.persistence.disk import read_file, replace_file
from amqp_server.persistence.recovery import STAMP_NAME
from amqp_server.persistence.store import Store
from amqp_server.server.settings import StartupError

log = logging.getLogger(__name__)

_INTERVAL_S = 5
_STAMPS_KEPT = 1000  # in etcd's history


class RollbackGuard:
    def __init__(self, store: Store, etcd: Etcd, view: EtcdView, members: Membership) -> None:
        self._store = store
        self._etcd = etcd
        self._view = view
        self._members = members
        self._number = 0
        self._position = -1  # of the journal, as last posted
        self._old_revision = 0
        self._lock = trio.Lock()

    def is_behind(self, has_joined: bool) -> bool:
        """Call this once, after the view is loaded and before this node registers."""
        entry = self._view.folder("stamps").get(self._members.me.disk)
        number, position = (0, 0) if entry is None else msgpack.unpackb(entry.value)
        try:
            stored = int(read_file(self._store.disk, STAMP_NAME))
        except (FileNotFoundError, ValueError):
            stored = 0
        except OSError as error:  # it may be intact, so nothing can be concluded
            raise StartupError(f"cannot read {STAMP_NAME} in the data directory: {error}") from None
        self._number = max(number, stored)
        is_missing = has_joined and not stored  # etcd may have lost its own
        return bool(is_missing or stored < number or self._store.journal.synced < position)

    async def renew(self) -> None:
        """Raises `EtcdError`. A full disk only puts it off."""
        async with self._lock:
            self._number += 1
            number, position = self._number, self._store.journal.synced
            try:
                content = b"%d\n" % number
                await trio.to_thread.run_sync(replace_file, self._store.disk, STAMP_NAME, content)
            except OSError as error:
                log.debug("cannot write %s: %s", STAMP_NAME, error)
                return
            etcd, members = self._etcd, self._members
            put = etcd.put(f"stamps/{members.me.disk}", msgpack.packb([number, position]))
            _, revision = await etcd.transact([members.is_me()], put)
            self._position = position
        if number % _STAMPS_KEPT == 0:
            await etcd.compact(self._old_revision)
            self._old_revision = revision
        self._old_revision = self._old_revision or revision

    async def run(self) -> None:
        while True:
            await trio.sleep(_INTERVAL_S)
            if self._store.journal.synced != self._position:
                with suppress(EtcdError):
                    await self.renew()
