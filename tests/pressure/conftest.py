"""Faults to put a broker under: a small real disk, a stepped clock, a failing sync, a bug."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.load import LoadClient
from support.process import BrokerProcess
from support.waiting import wait_until


@pytest.fixture(autouse=True)
def _linux_only():
    if sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.fixture
def connect():
    """Open clients that are closed after the test."""
    clients = []

    def open_client(broker, **options):
        clients.append(LoadClient(broker.url, **options))
        return clients[-1]

    yield open_client
    for client in clients:
        client.close()


class Faults:
    def __init__(self, folder):
        self._folder = folder
        paths = [str(Path(__file__).with_name("faults")), *os.getenv("PYTHONPATH", "").split(":")]
        self.env = {"PYTHONPATH": ":".join(filter(None, paths)), "FAULT_SWITCHES": str(folder)}

    def step_wall_clock(self, seconds):
        (self._folder / "step").symlink_to(str(seconds))

    def fail_syncs(self, pattern="*"):
        (self._folder / "sync").symlink_to(pattern)

    def mend_syncs(self):
        (self._folder / "sync").unlink()

    def plant_bug(self, broker, function, error=TypeError):
        """Make the broker's next call of that uncompiled function raise."""
        switch = self._folder / "bug"
        switch.symlink_to(f"{function} {error.__name__}")
        broker.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: not switch.is_symlink())


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


class SmallDisk:
    """A broker whose data directory is on a tmpfs of 48 MiB."""

    def __init__(self, path, log_folder):
        self._filler = path / "someone-elses"
        self.broker = BrokerProcess(log_folder)
        self.broker.data_dir = path / "data"

    def fill(self):
        """Take every byte that is free now, as another program might."""
        with self._filler.open("ab", buffering=0) as file, pytest.raises(OSError) as caught:  # noqa: PT011, PT012
            while True:
                file.write(bytes(1 << 20))
        assert caught.value.errno == errno.ENOSPC

    def free(self):
        self._filler.unlink()


@pytest.fixture
def small_disk(tmp_path):
    """The mount lives in a namespace of its own, and is reached through its holder's root."""
    if not shutil.which("unshare"):
        pytest.skip("needs `unshare`")
    mount = tmp_path / "mount"
    mount.mkdir()
    script = 'mount -t tmpfs -o size=48m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "-m" if os.getuid() == 0 else "-rm", "sh", "-c", script, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs permission to mount a tmpfs in a new namespace")
        disk = SmallDisk(Path(f"/proc/{holder.pid}/root{mount}"), tmp_path)
        disk.broker.start()
        yield disk
        disk.broker.kill()
    assert "Traceback" not in disk.broker.log, disk.broker.log
