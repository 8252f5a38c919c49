"""Short ways to drive a store without a broker."""

from amqp_server.persistence.checkpoint import make_checkpoint
from amqp_server.persistence.journal_files import JournalWriter
from amqp_server.persistence.message import NEVER, Message


class Writer:
    """Does a store's disk work, at once."""

    def __init__(self, store):
        self.store = store
        self._journal = JournalWriter(store.disk)

    def sync(self):
        journal = self.store.journal
        journal.cut()
        while batch := journal.next_batch():
            self._journal.write(batch)
            journal.mark_synced(batch.number)

    def checkpoint(self):
        make_checkpoint(self.store, self.store.disk.free_bytes())


def put(backlog, body, rank=0, durable=True, due_ms=NEVER):
    return backlog.put(Message(b"\0\0", b"header", body, 1), rank, durable, due_ms)


def remove(backlog, seq):
    body = backlog.read(seq).body
    backlog.take(seq, len(body))
    backlog.remove(seq, len(body), True)
    return body


def take_all(backlog):
    """The bodies in the order of delivery, without those that turn out damaged."""
    bodies = []
    while backlog.ready:
        if backlog.read(seq := backlog.first()) is not None:
            bodies.append(remove(backlog, seq))
    return bodies
