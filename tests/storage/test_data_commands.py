"""`amqp-server data`, on the directories of real brokers."""

import shutil
import subprocess
import threading
import time

import pytest
from click.testing import CliRunner
from storage.simulation.disk import SimulatedDisk
from storage.stores import Writer, put, take_all

from amqp_server.management.cli.main import main
from amqp_server.persistence.backup import back_up
from amqp_server.persistence.errors import StorageError
from amqp_server.persistence.recovery import open_store
from support.amqp import count, drain_bodies, publish
from support.process import COMMAND
from support.waiting import wait_until

BODIES = [b"%04d" % number * 10_000 for number in range(10)]


def data(command, folder, *arguments, status=0):
    result = CliRunner().invoke(
        main, ["data", command, "--data-dir", str(folder), *map(str, arguments)]
    )
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip(folder, pattern, text):
    (path,) = folder.glob(pattern)
    content = bytearray(path.read_bytes())
    content[content.index(text)] ^= 1
    path.write_bytes(content)
    return path.name


@pytest.fixture
def broker(start_broker, connect):
    broker = start_broker()
    channel = connect(broker)
    channel.queue_declare("orders", durable=True)
    channel.confirm_delivery()
    publish(channel, "orders", *BODIES, delivery_mode=2)
    channel.connection.close()
    return broker


def test_a_damaged_page_is_passed_over_by_the_broker_and_taken_out_by_a_repair(broker, connect):
    assert "locked" in data("repair", broker.data_dir, status=1)
    broker.stop()
    assert "no damage" in data("check", broker.data_dir)
    name = flip(broker.data_dir, "pages-*", BODIES[4])
    assert drain_bodies(connect(broker.start()), "orders") == BODIES[:3] + BODIES[6:]
    assert broker.log.count(f"{name} is damaged") == 1
    broker.stop()
    report = data("check", broker.data_dir, status=1)
    assert f"{name} is damaged at offset" in report
    assert "3 messages of queue 'orders' in vhost '/'" in report
    assert f"damaged-{name}" in data("repair", broker.data_dir)
    assert count(connect(broker.start()), "orders") == 0


def test_messages_whose_queue_was_lost_are_kept_in_lost_and_found(broker, connect):
    broker.kill()
    name = flip(broker.data_dir, "journal-*", b"orders")
    with pytest.raises(RuntimeError, match=f"{name} is damaged at offset .* data repair"):
        broker.start()
    assert "put 10 messages" in data("repair", broker.data_dir)
    assert drain_bodies(connect(broker.start(), "lost+found"), "recovered-1") == BODIES


def test_delayed_messages_whose_exchange_was_lost_do_not_expire_in_lost_and_found(broker, connect):
    channel, arguments = connect(broker), {"x-delayed-type": "fanout"}
    channel.confirm_delivery()
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    for body, delay_ms in (b"lost with its batch", 3_600_000), (b"overdue", 1000):
        publish(channel, "", body, exchange="later", delivery_mode=2, headers={"x-delay": delay_ms})
    broker.kill()
    due_s = time.monotonic() + 1
    flip(broker.data_dir, "journal-*", b"lost with its batch")
    assert "put 1 messages" in data("repair", broker.data_dir)
    wait_until(lambda: time.monotonic() > due_s)
    assert drain_bodies(connect(broker.start(), "lost+found"), "recovered-2") == [b"overdue"]


def test_a_newer_format_is_refused_untouched(broker, tmp_path):
    broker.kill()
    (broker.data_dir / "format").write_text("amqp-server data format 2\n" * 2)
    before = contents(broker.data_dir)
    with pytest.raises(RuntimeError, match=r"format 2.*upgrade amqp-server"):
        broker.start()
    for command, *arguments in ["check"], ["repair"], ["backup", tmp_path / "copy"]:
        assert "upgrade amqp-server" in data(command, broker.data_dir, *arguments, status=1)
    assert contents(broker.data_dir) == before


def test_other_directories_are_refused_untouched(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "holds no data" in data("repair", tmp_path, status=1)
    assert "not empty" in data("backup", tmp_path, tmp_path, status=1)
    assert "does not exist" in data("check", tmp_path / "absent", status=2)
    assert contents(tmp_path) == {"notes": b"mine"}


def test_a_backup_under_load_holds_whole_transactions_and_all_that_was_committed(
    broker, connect, tmp_path
):
    channel, committed, is_over = connect(broker.restart()), [], threading.Event()
    channel.tx_select()

    def transact():
        while not is_over.is_set() and len(committed) < 4000:
            pair = [b"%d %s" % (len(committed), half) for half in (b"a", b"b")]
            publish(channel, "orders", *pair, delivery_mode=2)
            channel.tx_commit()
            committed.extend(pair)

    client = threading.Thread(target=transact)
    client.start()
    try:
        before = wait_until(lambda: len(committed))
        command = [*COMMAND, "data", "backup", "--data-dir", broker.data_dir, tmp_path / "copy"]
        subprocess.run(command, check=True)
    finally:
        is_over.set()
        client.join()
    broker.kill()
    shutil.rmtree(broker.data_dir)
    (tmp_path / "copy").rename(broker.data_dir)
    restored = drain_bodies(connect(broker.start()), "orders")
    assert restored == (BODIES + committed)[: len(restored)]
    assert len(restored) >= len(BODIES) + before
    assert len(restored) % 2 == 0


def test_a_broker_never_starts_on_half_a_backup():
    store, target, images = open_store(SimulatedDisk()), SimulatedDisk(), []
    put(store.open_backlog(True), b"x")
    Writer(store).sync()
    target.before_change = lambda _: images.append(target.contents())
    back_up(store.disk, target)
    *halves, whole = [image for image in images if "format" in image]
    assert take_all(open_store(SimulatedDisk(whole)).backlogs[1]) == [b"x"]
    for half in halves:
        with pytest.raises(StorageError):
            open_store(SimulatedDisk(half))


class Interrupted(SimulatedDisk):
    """Something happens just before one of the reader's calls."""

    calls_left, interruption = -1, None

    def _count(self):
        self.calls_left -= 1
        if self.calls_left == 0:
            self.interruption()

    def names(self):
        self._count()
        return super().names()

    def open(self, name):
        self._count()
        return super().open(name)


@pytest.mark.parametrize("call", range(1, 9))
def test_a_checkpoint_at_any_step_of_a_backup_costs_it_nothing(call):
    store = open_store(source := Interrupted())
    gone, kept, writer = store.open_backlog(True), store.open_backlog(True), Writer(store)
    put(gone, b"in a page file that the next checkpoint deletes")
    writer.checkpoint()
    store.pager.files.retire(1)
    gone.purge()
    put(kept, b"in the journal")
    writer.sync()
    source.calls_left, source.interruption = call, writer.checkpoint
    back_up(source, target := SimulatedDisk())
    assert source.calls_left <= 0
    restored = open_store(target)
    assert [take_all(each) for each in restored.backlogs.values()] == [[], [b"in the journal"]]
