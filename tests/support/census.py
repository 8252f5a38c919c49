"""Count a real broker's objects: those alive, and those that only a collection would free."""

import json
import os
import signal
from pathlib import Path

from support.waiting import wait_until


class Census:
    """Make it before the broker starts. The broker then collects no garbage by itself."""

    def __init__(self, broker):
        self._broker, self._path = broker, broker.log_path.with_name("census")
        paths = [str(Path(__file__).with_name("census_site")), os.getenv("PYTHONPATH")]
        env = {"PYTHONPATH": ":".join(filter(None, paths)), "CENSUS": str(self._path)}
        broker.env = broker.env | env

    def take(self):
        self._path.unlink(missing_ok=True)
        self._broker.process.send_signal(signal.SIGUSR1)
        wait_until(self._path.exists)
        return json.loads(self._path.read_text())
