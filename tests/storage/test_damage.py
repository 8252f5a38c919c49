"""Damage is found, named and never delivered, and a repair saves the rest."""

from random import Random

import pytest
from storage.simulation.disk import SimulatedDisk
from storage.simulation.run import Simulation
from storage.stores import Writer, put, take_all

from amqp_server.broker.restore import restore_broker
from amqp_server.broker.salvage import LOST_AND_FOUND, salvage
from amqp_server.persistence.errors import DamagedData
from amqp_server.persistence.inspection import Inspection
from amqp_server.persistence.journal_scan import JournalScan
from amqp_server.persistence.recovery import open_store
from amqp_server.persistence.snapshot import read_snapshot

BODIES = [b"message %02d" % number for number in range(12)]
JOURNAL, PAGES = "journal-00000002", "pages-00000001"
NOW_MS = 1_800_000_000_000


@pytest.fixture(scope="module")
def files():
    """Three extents and then three batches of two messages each, and a seal."""
    store = open_store(SimulatedDisk())
    backlog, writer = store.open_backlog(True), Writer(store)
    for number, body in enumerate(BODIES, 1):
        put(backlog, body)
        if number % 2 == 0 and number < 6:
            store.pager.save_next(backlog.pages[0])
        elif number % 2 == 0:
            writer.checkpoint() if number == 6 else writer.sync()
    writer.sync()
    contents = store.disk.contents()
    return contents | {JOURNAL: contents[JOURNAL].rstrip(b"\0") + bytes(8)}


def flipped(files, name, offset, bit=0):
    data = bytearray(files[name])
    data[offset] ^= 1 << bit
    return SimulatedDisk(files | {name: data})


def served(disk):
    return take_all(open_store(disk).backlogs[1])


def served_if_it_starts(disk):
    try:
        return served(SimulatedDisk(disk.contents()))
    except DamagedData:
        return []


@pytest.mark.parametrize("name", ["snapshot", JOURNAL, PAGES])
def test_a_flipped_bit_anywhere_is_named_and_costs_one_batch_or_extent_at_most(files, name):
    for offset in range(len(files[name])):
        disk = flipped(files, name, offset, offset % 8)
        assert set(served_if_it_starts(disk)) <= set(BODIES)
        before, inspection = disk.contents(), Inspection(disk)
        assert disk.contents() == before
        (stretch,) = inspection.damaged + inspection.journal.torn
        assert stretch.name == name
        assert stretch.offset <= offset < stretch.offset + stretch.size_bytes

        (kept,) = inspection.repair()
        assert disk.contents()[kept] == before[name][stretch.offset :][: stretch.size_bytes]
        assert not Inspection(disk).damaged
        saved = served(disk)
        assert saved == [body for body in BODIES if body in saved]
        has_messages = name != "snapshot" and inspection.damaged
        assert len(saved) == (10 if has_messages else 12)


def test_a_flipped_bit_in_the_format_file_stops_the_start_and_is_repaired(files):
    for offset in range(len(files["format"])):
        for bit in range(8):
            disk = flipped(files, "format", offset, bit)
            with pytest.raises(DamagedData, match="format"):
                open_store(disk)
            Inspection(disk).repair()
            assert served(disk) == BODIES


def test_damage_in_the_journal_stops_the_start_and_is_left_in_place(files):
    disk = flipped(files, JOURNAL, files[JOURNAL].index(BODIES[-1]))
    before = disk.contents()
    with pytest.raises(DamagedData, match=rf"{JOURNAL} is damaged at offset \d+: batch 4 is"):
        open_store(disk)
    assert disk.contents() == before


def test_a_torn_write_is_cut_and_kept_aside(files):
    end = files[JOURNAL].index(BODIES[-1])
    disk = SimulatedDisk(files | {JOURNAL: files[JOURNAL][:end]})
    assert served(disk) == BODIES[:10]
    (aside,) = [name for name in disk.names() if name.startswith("torn-")]
    assert disk.contents()[JOURNAL] + disk.contents()[aside] == files[JOURNAL][:end]


@pytest.mark.parametrize(
    ("name", "content", "saved"),
    [
        (PAGES, None, BODIES[6:]),
        (PAGES, b"", BODIES[6:]),
        ("format", None, BODIES),
        ("format", b"rubbish", BODIES),
    ],
)
def test_a_repair_gets_past_a_missing_or_overwritten_file(files, name, content, saved):
    disk = SimulatedDisk({k: v for k, v in (files | {name: content}).items() if v is not None})
    inspection = Inspection(disk)
    assert {stretch.name for stretch in inspection.damaged} == {name}
    inspection.repair()
    backlog = open_store(disk).backlogs[1]
    assert backlog.ready_bytes == sum(map(len, saved))
    assert take_all(backlog) == saved


def test_messages_set_aside_outlast_a_checkpoint_and_return_with_their_file(files):
    disk = flipped(files, PAGES, files[PAGES].index(BODIES[2]))
    store = open_store(disk)
    assert take_all(store.backlogs[1]) == BODIES[:2] + BODIES[4:]
    Writer(store).checkpoint()
    assert Inspection(disk).lost == {1: 2}
    assert served(SimulatedDisk(disk.contents() | {PAGES: files[PAGES]})) == BODIES[2:4]


def test_a_repair_can_lose_power_at_any_step(files):
    disk, images, random = flipped(files, JOURNAL, 50), [], Random(1)
    disk.before_change = lambda _: images.extend(disk.after_power_loss(random) for _ in range(8))
    Inspection(disk).repair()
    assert len(images) > 100
    for image in images:
        Inspection(image).repair()
        assert served(image) == BODIES[:6] + BODIES[8:]
        assert any(name.startswith(f"damaged-{JOURNAL}") for name in image.names())


def repaired_without(files, name, offset):
    disk = flipped(files, name, offset)
    inspection = Inspection(disk)
    intact = sum(backlog.ready for backlog in inspection.store.backlogs.values())
    changes = salvage(inspection.store, NOW_MS)
    inspection.repair()
    return restore_broker(open_store(disk), NOW_MS), intact, changes


def test_a_broker_starts_after_the_loss_of_any_batch_of_a_workload():
    simulation = Simulation(1, checkpoints=False).run(lives=1)
    files, changes = simulation.disk.contents(), []
    scan = JournalScan(simulation.disk, read_snapshot(simulation.disk))
    places = [(scan.names[-1], batch.offset) for batch in scan.batches()]
    for name, offset in places[:-1]:
        broker, intact, made = repaired_without(files, name, offset)
        queues = [queue for vhost in broker.vhosts.values() for queue in vhost.queues.values()]
        exchanges = [each for vhost in broker.vhosts.values() for each in vhost.exchanges.values()]
        backlogs = [each for queue in queues for each in queue.local.backlogs() if each]
        rooms = [each.delay.waiting for each in exchanges if each.delay]
        backlogs += [room.backlog for room in rooms if room]
        assert sum(backlog.ready for backlog in backlogs) == intact
        assert "guest" in broker.users.by_name
        if LOST_AND_FOUND in broker.vhosts:
            assert LOST_AND_FOUND in broker.users.by_name["guest"].permissions
        changes += made
    for kind in "made vhost '/' again", "dropped the binding", f"in vhost '{LOST_AND_FOUND}'":
        assert any(kind in change for change in changes), kind
