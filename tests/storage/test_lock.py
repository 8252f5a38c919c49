"""One process at a time uses a data directory.

Another host on NFS sees only locks on files, and an earlier release locks only the directory. A
lock on just the one or the other stands in for each.
"""

import fcntl
import os
from contextlib import closing, contextmanager

import pytest
from storage.test_data_commands import contents, data

from amqp_server.persistence.disk import Directory
from amqp_server.persistence.errors import StorageError
from amqp_server.persistence.recovery import open_store

RIVALS = pytest.mark.parametrize("name", ["lock", "."], ids=["another host", "an earlier release"])


@contextmanager
def locking(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@RIVALS
def test_a_running_broker_keeps_out(start_broker, name):
    broker = start_broker()
    with pytest.raises(BlockingIOError), locking(broker.data_dir / name):
        pass


@RIVALS
def test_a_broker_is_kept_out_by(start_broker, name, tmp_path):
    broker = start_broker()
    broker.kill()
    before = contents(broker.data_dir)
    with locking(broker.data_dir / name):
        with pytest.raises(RuntimeError, match="locked by another amqp-server"):
            broker.start()
        for command in "check", "repair":
            assert "locked" in data(command, broker.data_dir, status=1)
        data("backup", broker.data_dir, tmp_path / "copy")
    assert contents(broker.data_dir) == before
    broker.start()


def test_a_directory_without_the_file_gets_it_only_from_a_broker_that_starts(start_broker):
    broker = start_broker()
    broker.stop()
    (broker.data_dir / "lock").unlink()
    assert "no damage" in data("check", broker.data_dir)
    newer = broker.data_dir / "format"
    current = newer.read_text()
    newer.write_text("amqp-server data format 999\n" * 2)
    with pytest.raises(RuntimeError, match="upgrade amqp-server"):
        broker.start()
    assert "lock" not in contents(broker.data_dir)
    newer.write_text(current)
    assert "lock" in contents(broker.start().data_dir)


def test_of_two_hosts_that_find_no_lock_file_the_slower_changes_nothing(tmp_path):
    with closing(Directory(tmp_path)) as slower:
        (tmp_path / "lock").touch()
        with pytest.raises(StorageError, match="locked"):
            open_store(slower)
    assert contents(tmp_path) == {"lock": b""}
