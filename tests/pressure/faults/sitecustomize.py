"""Python loads this into a broker that has this folder on PYTHONPATH. Files switch faults on."""

import builtins
import contextlib
import errno
import os
import signal
import sys
import time
from pathlib import Path

_SWITCHES = Path(os.environ["FAULT_SWITCHES"])
_real_time, _real_sync = time.time, os.fdatasync


def _stepped_time():
    with contextlib.suppress(FileNotFoundError):
        return _real_time() + float(os.readlink(_SWITCHES / "step"))
    return _real_time()


def _failing_sync(descriptor):
    with contextlib.suppress(FileNotFoundError):
        if Path(f"/proc/self/fd/{descriptor}").readlink().match(os.readlink(_SWITCHES / "sync")):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
    _real_sync(descriptor)


def _plant_bug(*_):
    """The next call of the named Python function raises. It may come from compiled code."""
    function, kind = os.readlink(_SWITCHES / "bug").split()

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == function:
            raise getattr(builtins, kind)("planted")  # which also ends the watching

    sys.setprofile(watch)
    (_SWITCHES / "bug").unlink()


signal.signal(signal.SIGUSR1, _plant_bug)
time.time, os.fdatasync = _stepped_time, _failing_sync
