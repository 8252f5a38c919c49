"""A test broker's process, and the private socket pair that controls it.

The first request says how to start. Each later one is a control's name and arguments. Every
request gets one answer: a complaint or None, and a result.
"""

import glob
import os
import socket
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

_ANSWER_TIMEOUT_S = 120
# What Python itself may need in order to start. The rest is for the user's program.
_INHERITED = ("HOME", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONPYCACHEPREFIX")
_INHERITED_PREFIXES = ("LANG", "LC_", "LD_", "DYLD_", "PYTHONDONTWRITE")
# The folders go last on the path, so that they supply what is missing and hide nothing.
_START = """import sys
sys.path += sys.argv[1:]
from amqp_server.management.test_controls.main import main
main()"""


class BrokerError(Exception):
    """The test broker can't do what was asked, or is not running."""


def reserve_port() -> socket.socket:
    """While this socket is open, its port is given to no one who asks for a free one.

    It never listens. Its wildcard address is what lets the broker bind loopback beside it on BSD.
    """
    reservation = socket.socket()
    reservation.bind(("", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return reservation


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED or name.startswith(_INHERITED_PREFIXES)
    }


def _installation_folders() -> list[str]:
    """Some tools install us, or our dependencies, outside the interpreter's own path."""
    folders = [os.path.abspath(entry) for entry in sys.path]
    installed = [folder for folder in folders if glob.glob("*.dist-info", root_dir=folder)]
    return [str(Path(__file__).parents[2]), *installed]


class Process:
    """It ends, and removes its folder, when this object or the process that made it is gone."""

    def __init__(self, folder: Path) -> None:
        self.log_path = folder / "log"
        self._channel, far_end = Pipe()
        with far_end, self.log_path.open("ab") as log:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *_installation_folders()],
                stdin=far_end.fileno(),
                stdout=log,
                stderr=log,
                cwd=folder,
                env=_environment(),
                start_new_session=True,  # Ctrl-C is for the tests, whose teardown may need it
            )
        self.pid = self._popen.pid

    def is_running(self) -> bool:
        return self._popen.poll() is None

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def ask(self, *request: object) -> Any:
        """If this is interrupted, the process is killed: its next answer would be the wrong one."""
        try:
            self._channel.send(request)
            if not self._channel.poll(_ANSWER_TIMEOUT_S):
                raise TimeoutError
            complaint, result = self._channel.recv()
        except (EOFError, OSError) as error:
            self.kill()
            what = "stopped answering" if isinstance(error, TimeoutError) else "has exited"
            raise BrokerError(f"the test broker {what}. Its log:\n{self.log()}") from None
        except BaseException:
            self.kill()
            raise
        if complaint is not None:
            raise BrokerError(complaint)
        return result

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()
        self._channel.close()
