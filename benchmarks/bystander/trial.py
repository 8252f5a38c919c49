"""Run one event on a broker of its own, and take its figures."""

import os
import signal
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import httpx
import psutil
from harness.measuring import NotDone, time_limit
from harness.processes import peak_resident_bytes, reset_peak

from bystander.client import Client, Crowd, expect
from bystander.event import MIB
from bystander.probe import Bystander
from bystander.result import Result
from support.api import Api
from support.faulty_disk import FaultyDisk
from support.process import BrokerProcess

_SLOW = {"sync_ms": 5, "read_ms": 10, "write_ms": 10}
_AFTERMATH_S = 1  # the bystander stays for what an event leaves to be done
_IMPORT_ITEMS = 20_000
_ALARM_TIMEOUT_S = 5


class Setting(NamedTuple):
    command: list | None
    wrap: list | None
    disk: str  # "this", "slow" or "wrapped"
    scale: float
    timeout_s: float
    folder: str | None


class Trial:
    """What an event works with. All that it does before `measured` is its set-up."""

    def __init__(self, event, setting, result, stack):
        self._event, self._setting, self.result, self._stack = event, setting, result, stack
        self._bystander = self._own(Bystander())
        self._started = time.perf_counter()
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=setting.folder))
        self.broker = broker = BrokerProcess(folder, "--memory-limit", f"{result.limit_mib}MiB")
        broker.data_dir.mkdir()
        if setting.command:  # it must run its own code, whatever this process imports
            broker.command, broker.env = setting.command, {"PYTHONPATH": ""}
        if setting.disk == "slow" or event.hangs_disk:
            self.disk = FaultyDisk(broker)
        elif setting.wrap:
            prefix = [word.replace("{data}", str(broker.data_dir)) for word in setting.wrap]
            broker.command = [*prefix, *broker.command]
        stack.callback(self._kill)
        self._start()
        result.broker = broker.banner.splitlines()[0]
        self.api = self._own(Api(broker.http_url))
        self.api.client.timeout = None
        self.api.get("whoami")  # the first request loads the API, which is an event of its own

    def _own(self, thing):
        return self._stack.enter_context(closing(thing))

    def _processes(self):
        """A wrapper may stay as the broker's parent."""
        first = psutil.Process(self.broker.process.pid)
        return [first, *first.children(recursive=True)]

    def _start(self):
        self.broker.start()
        self._process = next(
            process
            for process in self._processes()
            if any(each.laddr.port == self.broker.port for each in process.net_connections("tcp"))
        )
        self.client = self.connect()

    def _kill(self):
        if self.broker.process and self.broker.process.poll() is None:
            for process in self._processes()[1:]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.broker.kill()

    def connect(self, vhost="%2F"):
        return self._own(Client(self.broker.url.removesuffix("%2F") + vhost))

    def crowd(self, heartbeat_s=0):
        return self._own(Crowd(self.broker.url, heartbeat_s))

    def restart(self):
        """Stop the broker, drop its files from the system's cache, and start it again."""
        self.client.close()
        self._process.send_signal(signal.SIGTERM)
        self.broker.process.communicate()
        for path in self.broker.data_dir.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._start()

    def define(self, **definitions):
        """Import them in the order given, in pieces that a request can hold."""
        for kind, items in definitions.items():
            for first in range(0, len(items), _IMPORT_ITEMS):
                self.api.post("definitions", **{kind: items[first : first + _IMPORT_ITEMS]})

    def total(self, kind):
        """How many queues or connections there are, with the bystander's and `client`."""
        return self.api.get("overview")["object_totals"][kind]

    def expect_messages(self, count):
        expect("messages in all", self.api.get("overview")["queue_totals"]["messages"], count)

    def has_alarm(self):
        return self.api.client.get("health/checks/alarms", timeout=_ALARM_TIMEOUT_S).is_error

    def remark(self, text):
        self.result.remarks.append(text)

    def _resident_mib(self):
        return self._process.memory_info().rss / MIB

    @contextmanager
    def measured(self):
        """The event itself. Its figures are taken even if it fails."""
        result, pid = self.result, self._process.pid
        self._bystander.watch(self.broker.url, pid)
        if self._setting.disk == "slow":
            self.disk.set(**_SLOW)
        reset_peak(pid)
        result.before_mib = self._resident_mib()
        started = time.perf_counter()
        result.set_up_s = started - self._started
        signal.setitimer(signal.ITIMER_REAL, self._setting.timeout_s * self._event.patience)
        try:
            yield
            result.took_s = time.perf_counter() - started
            signal.setitimer(signal.ITIMER_REAL, self._setting.timeout_s)  # for the checks
            time.sleep(_AFTERMATH_S)
        finally:
            vars(result).update(self._bystander.finish())
            if self.broker.process.poll() is None:
                result.peak_mib = peak_resident_bytes(pid) / MIB
                result.after_mib = self._resident_mib()
                with suppress(httpx.TransportError):
                    result.alarm = self.has_alarm()


def run(event, setting):
    result = Result(
        event.name,
        event.describe(setting.scale),
        setting.disk,
        event.size(setting.scale),
        event.limit_mib(setting.scale),
        is_exempt=event.is_one_message,
    )
    with ExitStack() as stack:
        try:
            with time_limit(setting.timeout_s):
                event.function(Trial(event, setting, result, stack), result.size)
        except (NotDone, TimeoutError):
            result.error = "did not finish" + " its set-up" * (result.set_up_s is None)
        except AssertionError as error:
            result.error = f"wrong result: {error}"
        except Exception as error:
            result.error = f"{type(error).__name__}: {error}"
    return result
