"""Look into a copy of the queue without changing it."""

from contextlib import suppress
from random import Random

from cluster.simulation.ledger import number_of

from amqp_server.cluster.replication.copies import Copy
from amqp_server.persistence.errors import DamagedData
from amqp_server.persistence.invariants import read_extent
from amqp_server.persistence.recovery import open_store


def live_slots(copy):
    for role, backlog in copy.present() if copy else []:
        for page in backlog.pages.values():
            yield from ((role, backlog, page, at) for at, state in enumerate(page.states) if state)


def read_number(backlog, page, slot):
    """The number of the message there, or None if that is damaged."""
    if message := page.in_memory(slot):
        return number_of(message.body)
    extent = page.extent_of(slot)
    with suppress(DamagedData):
        if messages := read_extent(backlog, page, extent):
            return number_of(messages[slot - extent.first].body)
    return None


class _Unlucky(Random):
    """With it, a power loss keeps nothing that wasn't synced."""

    def random(self):
        return 1

    def choice(self, choices):
        return choices[0]


def synced_numbers(disk, queue_id):
    """The messages that the shipped recovery finds after the worst of power losses."""
    store, copy = open_store(disk.after_power_loss(_Unlucky())), None
    if saved := store.definition(["copy", queue_id]):
        copy = Copy(store, queue_id, True)
        copy.restore(saved)
    return {read_number(*place) for _, *place in live_slots(copy)} - {None}
