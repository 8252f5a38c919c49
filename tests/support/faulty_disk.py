"""Put a real broker's data directory on a disk that a test can slow down, hang or break.

    disk = FaultyDisk(broker)  # before broker.start(); it also holds after a restart
    disk.set(sync_ms=2000)
    disk.set(failing_reads=1, read_errno=errno.EIO)
    disk.mend()

A preloaded library, faulty_disk.c, stands between the process and the C library.
"""

import atexit
import ctypes
import errno
import functools
import mmap
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.cluster import lacking, require

ALL = -1  # for `failing_reads`

_HEALTHY = {
    "sync_ms": 0,  # added to each sync
    "read_ms": 0,
    "write_ms": 0,
    "hang": False,  # syncs, reads and writes wait until this is cleared
    "failing_reads": 0,  # how many of the next reads fail, or ALL
    "read_errno": errno.EIO,
    "bad_offset": -1,  # if set, only reads that include this byte of a file fail
    "open_errno": 0,  # if set, every open fails with it
}
_COUNTERS = ["failed_reads", "failed_opens", "hung_calls", "reads_now", "most_reads_at_once"]


class _Faults(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in [*_HEALTHY, *_COUNTERS]),
        ("only", ctypes.c_char * 64),
    )


@functools.cache
def _library():
    folder = tempfile.mkdtemp(prefix="faulty-disk-")
    atexit.register(shutil.rmtree, folder)
    source, library = Path(__file__).with_suffix(".c"), Path(folder, "faulty_disk.so")
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


class FaultyDisk:
    """It starts out healthy. Pass `env` to any other command that should see the same disk."""

    def __init__(self, broker):
        if sys.platform != "linux":
            lacking("Linux")
        require("cc")
        broker.data_dir = broker.data_dir.resolve()
        path = broker.data_dir.with_name("faults")
        path.write_bytes(bytes(ctypes.sizeof(_Faults)))
        with path.open("r+b") as file:
            self._faults = _Faults.from_buffer(mmap.mmap(file.fileno(), 0))
        self.mend()
        self.env = {
            "LD_PRELOAD": str(_library()),
            "FAULTY_DISK_DIRECTORY": str(broker.data_dir),
            "FAULTY_DISK_FAULTS": str(path),
        }
        broker.env = broker.env | self.env

    def set(self, only=None, **faults):
        """Change some faults. With `only`, all faults spare files whose names start otherwise."""
        assert faults.keys() <= _HEALTHY.keys(), f"the faults are {list(_HEALTHY)}"
        if only is not None:
            self._faults.only = only.encode()
        for name in sorted(faults, key="failing_reads".__eq__):  # first how they fail, then when
            setattr(self._faults, name, faults[name])

    def mend(self):
        """End every fault, and release the calls that hang."""
        self.set(failing_reads=0)
        self.set(**_HEALTHY)
        self.set(only="")

    @property
    def failed_reads(self):
        return self._faults.failed_reads

    @property
    def failed_opens(self):
        return self._faults.failed_opens

    @property
    def most_reads_at_once(self):
        return self._faults.most_reads_at_once

    @property
    def hung_calls(self):
        """How many calls are waiting now."""
        return self._faults.hung_calls
